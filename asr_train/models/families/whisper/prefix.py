"""The tokens before a Whisper transcript: start, language, task and "no timestamps"."""

from collections.abc import Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance

# The usual codes of languages that Whisper has under others.
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he", "cmn": "zh"}


class Prefixes:
    def __init__(self, generation: Any, language: str | None, task: str, language_map: Mapping[str, str]) -> None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        self.start = generation.decoder_start_token_id
        self.no_timestamps = generation.no_timestamps_token_id
        self.multilingual = bool(getattr(generation, "is_multilingual", False))
        codes = generation.lang_to_id if self.multilingual else {"<|en|>": -1}
        self.languages: dict[str, int] = {code.strip("<|>"): token for code, token in codes.items()}
        self.codes = {token: code for code, token in self.languages.items()}
        names = (TO_LANGUAGE_CODE | _OTHER_CODES).items()
        self.languages |= {name: self.languages[code] for name, code in names if code in self.languages}
        self.languages |= {_key(name): self._required(to, "model.language_map's") for name, to in language_map.items()}
        self.tasks: dict[str, int] = generation.task_to_id if self.multilingual else {"transcribe": -1}
        self.default_language = self._required(language, "the language") if language else None
        self.default_task, self.length = task, 4 if self.multilingual else 2
        self.task_token(None)

    def known(self, language: str) -> int | None:
        """Takes codes, locales and English names: zh, zh-CN, Chinese."""
        key = _key(language)
        return self.languages.get(key, self.languages.get(key.partition("-")[0]))

    def language_token(self, language: str | None) -> int | None:
        """The model's own language serves in place of one that is missing or unknown. None if there is neither."""
        if language and self.default_language is None:
            return self._required(language, "the data's language", " Or name a related one as the model's language.")
        return (language and self.known(language)) or self.default_language

    def task_token(self, task: str | None) -> int:
        name = (task or self.default_task).lower()
        if name not in self.tasks:
            raise UserError(f"This Whisper model has no task '{name}'. {suggest(name, self.tasks)}")
        return self.tasks[name]

    def of(self, utterance: Utterance, detected: int | None = None, timed: bool = False) -> list[int]:
        tokens = [self.start]
        if self.multilingual:
            language = self.language_token(utterance.language) or detected or self.languages["en"]  # a filler has none
            tokens += [language, self.task_token(utterance.task)]
        if timed:
            return tokens
        return [*tokens, self.no_timestamps]

    def _required(self, language: str, where: str, remedy: str = "") -> int:
        token = self.known(language)
        if token is None:
            nearest = suggest(_key(language).partition("-")[0], self.languages)
            raise UserError(f"This Whisper model does not know {where} '{language}'. {nearest}{remedy}")
        return token


def _key(language: str) -> str:
    return language.strip("<|>").lower().replace("_", "-")
