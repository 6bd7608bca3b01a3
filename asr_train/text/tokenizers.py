"""Character and SentencePiece tokenizers. They hold no special tokens: those belong to the model."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import sentencepiece

from asr_train.core.errors import UserError
from asr_train.core.schema import up_to
from asr_train.core.seeds import derive_seed
from asr_train.core.writing import write_json

CHARACTERS_FILE, SENTENCEPIECE_FILE = "characters.json", "sentencepiece.model"
PRETRAINED_FOLDER = "tokenizer"
MOST_TRAINING_SENTENCES = 2_000_000


@dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["char", "bpe", "unigram"] | None = None  # None uses the starting model's tokenizer, or else char
    vocab_size: Annotated[int, up_to(1_000_000)] | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        if self.path and (self.kind or self.vocab_size):
            raise UserError("tokenizer.path names a ready tokenizer, so set tokenizer.kind and vocab_size to null.")
        if (self.kind in ("bpe", "unigram")) != (self.vocab_size is not None):
            raise UserError("tokenizer.vocab_size goes with tokenizer.kind=bpe or unigram. Set both or neither.")


class Tokenizer(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns token IDs. Characters that `unknown` reports are dropped."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def pieces(self) -> list[str]:
        """Each token's text, with a space where a word begins."""

    @abstractmethod
    def unknown(self, text: str) -> set[str]:
        """The characters of `text` that no token can express."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @property
    def fingerprint(self) -> int:
        return derive_seed(type(self).__name__, json.dumps(self.pieces()))


class CharacterTokenizer(Tokenizer):
    def __init__(self, characters: Sequence[str]) -> None:
        self.characters = list(characters)
        self.tokens = {character: token for token, character in enumerate(characters)}

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> list[int]:
        return [self.tokens[character] for character in text if character in self.tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join("".join(self.characters[token] for token in tokens).split())

    def pieces(self) -> list[str]:
        return self.characters

    def unknown(self, text: str) -> set[str]:
        return set(text).difference(self.tokens)

    def save(self, folder: Path) -> None:
        write_json(folder / CHARACTERS_FILE, self.characters)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self.model = sentencepiece.SentencePieceProcessor(model_proto=serialised)
        self.unknown_token = self.model.unk_id()

    def __len__(self) -> int:
        return int(self.model.vocab_size())

    def encode(self, text: str) -> list[int]:
        return [token for token in self.model.encode(text) if token != self.unknown_token]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self.model.decode(list(tokens)).split())

    def pieces(self) -> list[str]:
        return [self.model.id_to_piece(token).replace("▁", " ") for token in range(len(self))]

    def unknown(self, text: str) -> set[str]:
        if self.unknown_token not in self.model.encode(text):
            return set()
        return {character for character in set(text) if self.unknown_token in self.model.encode(character)}

    def save(self, folder: Path) -> None:
        (folder / SENTENCEPIECE_FILE).write_bytes(self.serialised)

    @property
    def fingerprint(self) -> int:
        return derive_seed(self.serialised.hex())


def train_tokenizer(config: TokenizerConfig, texts: Iterable[str], count: int) -> Tokenizer:
    """`count` is the number of texts. Above MOST_TRAINING_SENTENCES, SentencePiece trains on every nth text."""
    stride = 1 + count // MOST_TRAINING_SENTENCES
    characters, sample = {" "}, []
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
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample),
        model_writer=model,
        model_type=config.kind,
        vocab_size=config.vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        user_defined_symbols=sorted(characters.difference(" ", *sample)),
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # the trained model depends on the number of threads
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())
