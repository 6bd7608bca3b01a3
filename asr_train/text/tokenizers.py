"""Character and SentencePiece tokenizers, and how they are learnt. Special tokens belong to the model."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import sentencepiece

from asr_train.core.errors import UserError
from asr_train.core.schema import up_to
from asr_train.core.seeds import derive_seed
from asr_train.storage.writing import write_json

CHARACTERS_FILE = "characters.json"
SENTENCEPIECE_FILE = "sentencepiece.model"
PRETRAINED_FOLDER = "tokenizer"
RECOGNISER_FOLDER = "recogniser_tokenizer"
MOST_TRAINING_SENTENCES = 2_000_000


@dataclass(frozen=True)
class TokenizerConfig:
    kind: Literal["char", "bpe", "unigram"] | None = None  # None uses the starting model's tokenizer, or else char
    vocab_size: Annotated[int, up_to(1_000_000)] | None = None
    path: str | None = None
    grow: bool = True  # whether a starting model's vocabulary may change

    def __post_init__(self) -> None:
        if self.path and (self.kind or self.vocab_size):
            raise UserError("tokenizer.path names a ready tokenizer, so set tokenizer.kind and vocab_size to null.")
        if (self.kind in ("bpe", "unigram")) != (self.vocab_size is not None):
            raise UserError("tokenizer.vocab_size goes with tokenizer.kind=bpe or unigram. Set both or neither.")


class Tokenizer(ABC):
    starts_naturally = False  # see `PretrainedTokenizer.with_natural_starts`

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
    def save(self, folder: Path) -> None: ...

    def spells(self, text: str) -> bool:
        """Whether the text's tokens decode to it again."""
        return self.decode(self.encode(text)) == " ".join(text.split())

    def unknown(self, text: str) -> set[str]:
        """The characters of `text` that no token can express."""
        if self.spells(text):
            return set()
        return {character for character in set(text) if not self.spells(character)}

    def encode_following(self, text: str) -> list[int]:
        """Encodes a text that comes after another in one target."""
        return self.encode(text)

    def extended(self, characters: Sequence[str]) -> "Tokenizer":
        """A copy with a token for each of these after its own, if it can take more."""
        return self

    def in_other_case(self) -> "Tokenizer":
        """A copy whose tokens have capitals for small letters and the reverse, if it can be rewritten."""
        return self

    @property
    def learnt_as(self) -> tuple[str | None, int | None]:
        """Its kind, and the size that it reached."""
        return None, None

    @property
    def joins_pieces(self) -> bool:
        """Whether its text is just its pieces, one after another. That is not so if some stand for bytes."""
        return False

    def is_text(self, token: int) -> bool:
        """Whether a transcript may hold the token, as it never does a special one."""
        return True

    @cached_property
    def begins_word(self) -> list[bool]:
        return [piece.startswith(" ") for piece in self.pieces()]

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

    def extended(self, characters: Sequence[str]) -> Tokenizer:
        return CharacterTokenizer([*self.characters, *characters])

    def in_other_case(self) -> Tokenizer:
        return CharacterTokenizer([other_case(character) for character in self.characters])

    @property
    def learnt_as(self) -> tuple[str | None, int | None]:
        return "char", None

    def is_text(self, token: int) -> bool:
        return bool(self.characters[token])

    @property
    def joins_pieces(self) -> bool:
        return True


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self.model = sentencepiece.SentencePieceProcessor(model_proto=serialised)
        description = self._description()
        if _forget_origin(description):
            self.serialised = description.SerializeToString()
        # A normalisation that decoding does not undo would have the model learn another text than it is given.
        if description.normalizer_spec.precompiled_charsmap and not description.denormalizer_spec.precompiled_charsmap:
            description.normalizer_spec.precompiled_charsmap = b""
            self.model = sentencepiece.SentencePieceProcessor(model_proto=description.SerializeToString())
        self.unknown_token = self.model.unk_id()

    def __len__(self) -> int:
        return int(self.model.vocab_size())

    def encode(self, text: str) -> list[int]:
        return [token for token in self.model.encode(text) if token != self.unknown_token]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self.model.decode(list(tokens)).split())

    def pieces(self) -> list[str]:
        return [self.model.id_to_piece(token).replace("▁", " ") for token in range(len(self))]

    def save(self, folder: Path) -> None:
        (folder / SENTENCEPIECE_FILE).write_bytes(self.serialised)

    def extended(self, characters: Sequence[str]) -> Tokenizer:
        description = self._description()
        lowest = min(piece.score for piece in description.pieces)
        taken = {"\0", *(piece.piece for piece in description.pieces)}  # it takes no piece with a null in it
        for character in sorted(self.unknown("".join(characters)) - taken):
            description.pieces.add(piece=character, score=lowest - 1)
        return SentencePieceTokenizer(description.SerializeToString())

    @property
    def learnt_as(self) -> tuple[str | None, int | None]:
        settings = self._description().trainer_spec
        return settings.ModelType.Name(settings.model_type).lower(), settings.vocab_size

    @property
    def joins_pieces(self) -> bool:
        rewrites = self._description().denormalizer_spec.precompiled_charsmap
        return not (rewrites or any(map(self.model.is_byte, range(len(self)))))

    def is_text(self, token: int) -> bool:
        return not (self.model.is_unknown(token) or self.model.is_control(token))

    def _description(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(self.serialised)

    @property
    def fingerprint(self) -> int:
        return derive_seed(self.serialised.hex())


def other_case(text: str) -> str:
    """The text with its case swapped, apart from letters such as ß, which would not come back from that."""
    swappable = (each for each in text if len(each.swapcase()) == 1 and each.swapcase().swapcase() == each)
    return text.translate({ord(each): each.swapcase() for each in swappable})


def _forget_origin(description: Any) -> bool:
    """Clears the paths and the sample sentences that a SentencePiece model may hold. Returns whether it held any."""
    before = description.SerializeToString()
    description.DiscardUnknownFields()  # later versions of SentencePiece no longer know the field of the samples
    if hasattr(description, "self_test_data"):
        description.ClearField("self_test_data")
    paths = {
        "trainer_spec": ("input", "model_prefix", "seed_sentencepieces_file"),
        "normalizer_spec": ("normalization_rule_tsv",),
        "denormalizer_spec": ("normalization_rule_tsv",),
    }
    for section, keys in paths.items():
        settings = getattr(description, section)
        for key in keys:
            if getattr(settings, key, None):
                settings.ClearField(key)
    return bool(description.SerializeToString() != before)


def train_tokenizer(config: TokenizerConfig, texts: Iterable[str], count: int) -> Tokenizer:
    """Learns a tokenizer that can spell all of the texts.

    `count` is their number. Above MOST_TRAINING_SENTENCES, SentencePiece trains on every nth text.
    """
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
