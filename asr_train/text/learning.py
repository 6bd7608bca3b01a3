"""Learns a tokenizer that can spell all of its training text."""

import io
from collections.abc import Iterable

import sentencepiece

from asr_train.core.errors import UserError
from asr_train.text.tokenizers import CharacterTokenizer, SentencePieceTokenizer, Tokenizer, TokenizerConfig

MOST_TRAINING_SENTENCES = 2_000_000


def train_tokenizer(config: TokenizerConfig, texts: Iterable[str], count: int) -> Tokenizer:
    """`count` is the number of texts. Above MOST_TRAINING_SENTENCES, SentencePiece trains on every nth text."""
    stride = 1 + count // MOST_TRAINING_SENTENCES
    characters = {" "}
    sample = []
    for place, text in enumerate(texts):
        characters.update(text)
        if config.vocab_size and text and place % stride == 0:
            sample.append(text)
    if config.vocab_size is None:
        return CharacterTokenizer(sorted(characters))
    if not sample:
        raise UserError("Every transcript is empty, so no SentencePiece model can be trained. Use tokenizer=char.")
    if config.vocab_size <= len(characters):
        raise UserError(
            f"tokenizer.vocab_size is {config.vocab_size}, but the transcripts hold {len(characters)} different "
            "characters. Raise it, or use tokenizer=char."
        )
    if "▁" in characters:
        raise UserError(
            "A transcript holds '▁', which SentencePiece takes for a space. Remove it, or use tokenizer=char."
        )
    tokenizer = _train_sentencepiece(config, sample, characters.difference(" ", *sample))
    # It passes over some text, such as `<unk>` and its own reserved characters, and may round the rarest away.
    missing = sorted(tokenizer.unknown("".join(characters)))
    if missing:
        return tokenizer.extended(missing)
    return tokenizer


def _train_sentencepiece(config: TokenizerConfig, texts: list[str], other_characters: set[str]) -> Tokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type=config.kind,
        vocab_size=config.vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        user_defined_symbols=sorted(other_characters),
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # the trained model depends on the number of threads
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())
