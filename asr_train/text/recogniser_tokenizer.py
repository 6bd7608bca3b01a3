"""The tokenizer of a speech recogniser from transformers, used just as its makers use it."""

import json
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from asr_train.core.errors import import_extra
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import RECOGNISER_FOLDER, SentencePieceTokenizer, Tokenizer


class RecogniserTokenizer(PretrainedTokenizer):
    """Its size includes the special tokens, such as the blank."""

    def __init__(self, name: str, **options: Any) -> None:
        if Path(name, "tekken.json").is_file():  # AutoTokenizer knows Mistral's only by a model's config beside it
            import_extra("mistral_common", "voxtral")
            self.inner = import_extra("transformers", "voxtral").MistralCommonBackend.from_pretrained(name)
        else:
            super().__init__(name, **options)

    def plain(self, text: str) -> list[int]:
        if self._backend:
            return super().plain(text)
        return list(self.inner.encode(text, add_special_tokens=False))  # Mistral's, which never finds special tokens

    def encode_following(self, text: str) -> list[int]:
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        if text:
            return [token for token in self.plain(text) if not self._is_unknown(token)]
        return []

    def decode(self, tokens: Sequence[int]) -> str:
        # Parakeet's class would merge repeated tokens, as if they were CTC's frames.
        text = (self._backend or self.inner).decode(list(tokens), skip_special_tokens=True)
        return " ".join(text.split())

    def is_text(self, token: int) -> bool:
        return token not in self._special

    def holds_a_special_token(self, text: str) -> bool:
        return bool(self._backend) and any(each in text for each in self.inner.get_added_vocab())

    def extended(self, characters: Sequence[str]) -> Tokenizer:
        """They join the vocabulary proper. As added tokens, each would be followed by the start of a word."""
        description = json.loads(self._backend.to_str()) if self._backend else {}
        if description.get("model", {}).get("type") not in ("BPE", "Unigram"):
            return self
        normalise = self._backend.normalizer.normalize_str if self._backend.normalizer else str
        new = sorted(self.unknown("".join(map(normalise, characters))))
        pieces = [*self.inner.convert_ids_to_tokens(range(len(self))), *new]
        model = description["model"]
        if model["type"] == "BPE":
            model["vocab"] = {piece: token for token, piece in enumerate(pieces)}
        else:
            lowest = min(score for _, score in model["vocab"])
            model["vocab"] += [[piece, lowest] for piece in pieces[len(model["vocab"]) :]]
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            Path(folder, "tokenizer.json").write_text(json.dumps(description))
            return RecogniserTokenizer(folder)

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder / RECOGNISER_FOLDER)

    @property
    def _backend(self) -> Any:
        return getattr(self.inner, "backend_tokenizer", None)

    @cached_property
    def _special(self) -> set[int]:
        added = self.inner.added_tokens_decoder.items() if self._backend else ()
        return {*self.inner.all_special_ids, *(token for token, each in added if each.special)}


def as_stock(tokenizer: Tokenizer, blank: str) -> Any:
    """For CTC or a transducer in transformers. One of our own gets the blank as its last token."""
    if isinstance(tokenizer, RecogniserTokenizer):
        return tokenizer.inner
    library = import_extra("tokenizers", "pretrained")
    is_learnt = isinstance(tokenizer, SentencePieceTokenizer)
    score = tokenizer.model.get_score if isinstance(tokenizer, SentencePieceTokenizer) else lambda _: -1.0
    pieces = [(piece.replace(" ", "▁"), score(token)) for token, piece in enumerate(tokenizer.pieces())]
    backend = library.Tokenizer(library.models.Unigram([*pieces, (blank, 0.0)], unk_id=len(pieces)))
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme="always" if is_learnt else "never")
    backend.decoder = library.decoders.Metaspace()
    return import_extra("transformers", "pretrained").ParakeetTokenizer(tokenizer_object=backend, pad_token=blank)
