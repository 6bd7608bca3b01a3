"""The tokenizer of a Hugging Face model."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from asr_train.core.errors import import_extra
from asr_train.text.scripts import takes_no_space
from asr_train.text.tokenizers import PRETRAINED_FOLDER, Tokenizer


class PretrainedTokenizer(Tokenizer):
    """Encodes a transcript with a leading space, because these models were trained on words that follow a space."""

    def __init__(self, name: str, **options: Any) -> None:
        library = import_extra("transformers", "pretrained")
        self.inner: Any = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)

    def __len__(self) -> int:
        return len(self.inner)

    def plain(self, text: str) -> list[int]:
        """Encodes without special tokens. Text that looks like a special token is encoded as ordinary text."""
        return list(self.inner.encode(text, add_special_tokens=False, split_special_tokens=True))

    def encode(self, text: str) -> list[int]:
        tokens = self.encode_following(text)
        if self.starts_naturally and tokens[:1] == self.plain(" "):
            return tokens[1:]
        return tokens

    def encode_following(self, text: str) -> list[int]:
        if not text:
            return []
        space = "" if self.starts_naturally and takes_no_space(text[0]) else " "
        return [token for token in self.plain(space + text) if not self._is_unknown(token)]

    def with_natural_starts(self) -> Self:
        """A copy that starts no transcript with a lone space, and no Chinese or Japanese text with any space."""
        other = copy.copy(self)
        other.starts_naturally = True
        return other

    def decode(self, tokens: Sequence[int]) -> str:
        # The clean-up removes spaces before punctuation, which belong to the text in French, for example.
        text = self.inner.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

    def pieces(self) -> list[str]:
        pieces = self.inner.convert_ids_to_tokens(range(len(self)))
        return [(piece or "").replace("Ġ", " ").replace("▁", " ") for piece in pieces]

    def unknown(self, text: str) -> set[str]:
        if not any(map(self._is_unknown, self.plain(text))):
            return set()
        return {character for character in set(text) if any(map(self._is_unknown, self.plain(character)))}

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder / PRETRAINED_FOLDER)

    def _is_unknown(self, token: int) -> bool:
        return bool(token == self.inner.unk_token_id)
