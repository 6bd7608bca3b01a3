"""Encodes text as it stands, with the vocabulary of a tokenizer of the `tokenizers` library.

Such a tokenizer is made for prompts, and its tokens may spell another text than it was given. Its normaliser rewrites
and drops characters. It takes the name of a control token for that token. And it cuts the text at each added token and
marks every part as the start of a word, where the SentencePiece model that it was converted from did not.
"""

import json
import re
from typing import Any

from asr_train.core.errors import import_extra

_CONTROL = re.compile(r"<\|.*\|>")  # Whisper's timestamps and Parakeet's languages are not marked as special


class LiteralEncoder:
    def __init__(self, backend: Any) -> None:
        library = import_extra("tokenizers", "pretrained")
        self.controls: set[int] = set()
        added_words = {}
        for token, added in backend.get_added_tokens_decoder().items():
            if added.special or _CONTROL.fullmatch(added.content):
                self.controls.add(token)
            elif added.normalized and backend.normalizer:  # decoding gives its normalised form
                added_words[backend.id_to_token(token).replace("▁", " ")] = token
            else:
                added_words[added.content] = token

        steps = library.Tokenizer(library.models.BPE())  # without the vocabulary, which is slow to copy
        steps.normalizer = backend.normalizer
        steps.pre_tokenizer = backend.pre_tokenizer
        description = json.loads(steps.to_str())
        normalisers = [step for step in _steps(description["normalizer"], "normalizers") if _keeps_the_text(step)]
        self.start = ""
        if added_words and _stop_marking_starts(normalisers, _steps(description["pre_tokenizer"], "pretokenizers")):
            self.start = " "
        description["normalizer"] = {"type": "Sequence", "normalizers": normalisers}

        self.backend = library.Tokenizer.from_str(json.dumps(description))
        self.backend.model = backend.model
        self.backend.add_tokens([library.AddedToken(word, normalized=False) for word in added_words])
        # Added tokens are numbered in turn, so without the controls they may have got other numbers.
        self.renumbered = {self.backend.token_to_id(word): token for word, token in added_words.items()}

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, without the characters that have none."""
        if text and not text.startswith(" "):
            text = self.start + text
        encoding = self.backend.encode(text)
        tokens = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token = self.renumbered.get(token, token)
            if token in self.controls:  # the unknown token, or a piece of a unigram model such as </s>
                tokens += self._letter_by_letter(text[start:end])
            else:
                tokens.append(token)
        return tokens

    def words(self, text: str) -> list[str]:
        """The parts of a text that no token reaches beyond."""
        if not self.backend.pre_tokenizer:
            return [text]
        return [text[start:end] for _, (start, end) in self.backend.pre_tokenizer.pre_tokenize_str(text)]

    def _letter_by_letter(self, text: str) -> list[int]:
        tokens = map(self.backend.model.token_to_id, text)
        return [token for token in tokens if token is not None and token not in self.controls]


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """The steps of a normaliser or a pre-tokenizer. A sequence of them has its own under `key`."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for each in step[key] for inner in _steps(each, key)]


def _keeps_the_text(normaliser: dict[str, Any]) -> bool:
    """Whether it only writes the text as the vocabulary does, which decoding undoes."""
    return normaliser["type"] in ("Prepend", "ByteLevel") or normaliser.get("pattern") == {"String": " "}


def _stop_marking_starts(normalisers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]) -> bool:
    """Turns off, in place, each step that puts a space before every part of a text. Returns whether there was one."""
    found = False
    for step in normalisers + pre_tokenizers:
        if step["type"] == "Prepend":
            step["prepend"] = ""
            found = True
        elif step["type"] == "Metaspace" and step["prepend_scheme"] != "never":
            step["prepend_scheme"] = "never"
            found = True
        elif step.get("add_prefix_space"):
            step["add_prefix_space"] = False
            found = True
    return found
