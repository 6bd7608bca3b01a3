"""The wrapper of a Hugging Face tokenizer, and the way back from any of ours to one of theirs."""

import copy
import json
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from asr_train.core.errors import import_extra
from asr_train.core.seeds import derive_seed
from asr_train.text.literal import LiteralEncoder
from asr_train.text.scripts import takes_no_space
from asr_train.text.tokenizers import (
    PRETRAINED_FOLDER,
    RECOGNISER_FOLDER,
    SentencePieceTokenizer,
    Tokenizer,
    other_case,
)


class PretrainedTokenizer(Tokenizer):
    """The tokenizer of a Hugging Face model. Its size includes the special tokens, such as the blank.

    With `leading_space`, a transcript starts with a space, since Whisper and language models were trained on words
    that follow one. Without, the text is encoded as it is, as the makers of the other recognisers do.
    """

    def __init__(self, name: str, leading_space: bool, **options: Any) -> None:
        self.leading_space = leading_space
        self.inner: Any
        if not leading_space and Path(name, "tekken.json").is_file():
            # AutoTokenizer knows Mistral's only by a model's config beside it.
            import_extra("mistral_common", "voxtral")
            self.inner = import_extra("transformers", "voxtral").MistralCommonBackend.from_pretrained(name)
        else:
            library = import_extra("transformers", "pretrained")
            self.inner = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
            # The clean-up removes spaces before punctuation, which belong to the text in French, for example.
            self.inner.clean_up_tokenization_spaces = False

    def __len__(self) -> int:
        return len(self.inner)

    def plain(self, text: str) -> list[int]:
        """Encodes the text as it stands: no token is added, and the name of a special token is ordinary text."""
        if self._backend:
            return self.literal.encode(text)
        options = {}
        if self.leading_space:  # Mistral's refuses the option, and never finds special tokens
            options["split_special_tokens"] = True
        tokens = self.inner.encode(text, add_special_tokens=False, **options)
        return [token for token in tokens if self.is_text(token)]

    def encode(self, text: str) -> list[int]:
        tokens = self.encode_following(text)
        if self.starts_naturally and tokens[:1] == self.plain(" "):
            return tokens[1:]
        return tokens

    def encode_following(self, text: str) -> list[int]:
        if not text:
            return []
        starts_without_space = self.starts_naturally and takes_no_space(text[0])
        if self.leading_space and not starts_without_space:
            text = f" {text}"
        return self.plain(text)

    def with_natural_starts(self) -> Self:
        """A copy that starts no transcript with a lone space, and no Chinese or Japanese text with any space."""
        other = copy.copy(self)
        other.starts_naturally = True
        return other

    def decode(self, tokens: Sequence[int]) -> str:
        if self.leading_space:
            text = self.inner.decode(list(tokens), skip_special_tokens=True)
        else:
            # Parakeet's class would merge repeated tokens, as if they were CTC's frames.
            text = (self._backend or self.inner).decode(list(tokens), skip_special_tokens=True)
        return " ".join(text.split())

    def pieces(self) -> list[str]:
        """Each token's text. A byte that is only a part of a character is a lone surrogate."""
        if self.is_byte_level:
            return [text_of_bytes(name) for name in self._names()]
        return [name.replace("▁", " ") for name in self._names()]

    def is_text(self, token: int) -> bool:
        return token not in self._special

    def holds_a_special_token(self, text: str) -> bool:
        return bool(self._backend) and any(each in text for each in self.inner.get_added_vocab())

    def extended(self, characters: Sequence[str]) -> Tokenizer:
        """A copy with these in its vocabulary proper. As added tokens, each would be followed by a word's start."""
        if not self._backend:
            return self
        description = self.description()
        model = description["model"]
        if model.get("type") not in ("BPE", "Unigram"):
            return self
        names = self._names()
        pieces = [*names, *sorted(self.unknown("".join(characters)).difference(names))]
        if model["type"] == "BPE":
            model["vocab"] = {piece: token for token, piece in enumerate(pieces)}
        else:
            lowest = min(score for _, score in model["vocab"])
            model["vocab"] += [[piece, lowest] for piece in pieces[len(model["vocab"]) :]]
        return self.rebuilt(description)

    def in_other_case(self) -> Tokenizer:
        description = self.description()
        model = description.get("model", {})
        if model.get("type") != "BPE" or "<0x00>" in model["vocab"] or self.is_byte_level:
            return self
        added = self.inner.get_added_vocab()
        swapped = {other_case(name): token for name, token in model["vocab"].items() if name not in added}
        model["vocab"] = swapped | {name: token for name, token in model["vocab"].items() if name in added}
        model["merges"] = [[other_case(first), other_case(second)] for first, second in model["merges"]]
        return self.rebuilt(description)

    def description(self) -> dict[str, Any]:
        """The contents of its tokenizer.json. Empty if it has none."""
        if not self._backend:
            return {}
        return json.loads(self._backend.to_str())

    def rebuilt(self, description: dict[str, Any]) -> "PretrainedTokenizer":
        """A copy with another tokenizer.json."""
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            Path(folder, "tokenizer.json").write_text(json.dumps(description))
            return PretrainedTokenizer(folder, self.leading_space)

    def save(self, folder: Path) -> None:
        """Writes it into a subfolder, whose name records `leading_space`."""
        if self.leading_space:
            self.inner.save_pretrained(folder / PRETRAINED_FOLDER)
        else:
            self.inner.save_pretrained(folder / RECOGNISER_FOLDER)

    @property
    def fingerprint(self) -> int:
        # The two ways to start a transcript give other tokens. Stored runs hold hashes of these very labels.
        label = "PretrainedTokenizer" if self.leading_space else "RecogniserTokenizer"
        names = [name.replace("Ġ", " ").replace("▁", " ") for name in self._names()]
        return derive_seed(label, json.dumps(names))

    @property
    def is_byte_level(self) -> bool:
        """Whether its tokens stand for bytes, so that it can spell any text."""
        return bool(self._backend) and type(self._backend.decoder).__name__ == "ByteLevel"

    @cached_property
    def literal(self) -> LiteralEncoder:
        return LiteralEncoder(self._backend)

    @property
    def _backend(self) -> Any:
        """The tokenizer of the `tokenizers` library within it. Mistral's has none."""
        return getattr(self.inner, "backend_tokenizer", None)

    @cached_property
    def _special(self) -> set[int]:
        special = set(self.inner.all_special_ids)
        if self._backend:
            special.update(token for token, each in self.inner.added_tokens_decoder.items() if each.special)
        return special

    def _names(self) -> list[str]:
        """Each token as its vocabulary writes it."""
        return [name or "" for name in self.inner.convert_ids_to_tokens(range(len(self)))]


@cache
def byte_names() -> dict[int, str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return bytes_to_unicode()


@cache
def _bytes_by_name() -> dict[str, int]:
    return {name: byte for byte, name in byte_names().items()}


def text_of_bytes(name: str) -> str:
    """The text of a token of a byte-level vocabulary."""
    try:
        return bytes(map(_bytes_by_name().__getitem__, name)).decode(errors="surrogateescape")
    except KeyError:  # an added token, which is written as it is
        return name


def as_stock(tokenizer: Tokenizer, blank: str) -> Any:
    """The tokenizer for CTC or a transducer in transformers. One of our own gets the blank as its last token."""
    if isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer.inner
    library = import_extra("tokenizers", "pretrained")
    scores = [-1.0] * len(tokenizer)
    prepend_scheme = "never"
    if isinstance(tokenizer, SentencePieceTokenizer):
        scores = [tokenizer.model.get_score(token) for token in range(len(tokenizer))]
        prepend_scheme = "always"
    pieces = [(piece.replace(" ", "▁"), score) for piece, score in zip(tokenizer.pieces(), scores, strict=True)]
    backend = library.Tokenizer(library.models.Unigram([*pieces, (blank, 0.0)], unk_id=len(pieces)))
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    backend.decoder = library.decoders.Metaspace()
    return import_extra("transformers", "pretrained").ParakeetTokenizer(tokenizer_object=backend, pad_token=blank)
