"""The tokens before a Whisper transcript: start, language, task and "no timestamps"."""

import re
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance


class Prefixes:
    def __init__(self, generation: Any, language: str | None, task: str) -> None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        self.start, self.no_timestamps = generation.decoder_start_token_id, generation.no_timestamps_token_id
        self.multilingual = bool(getattr(generation, "is_multilingual", False))
        codes = generation.lang_to_id if self.multilingual else {"<|en|>": -1}
        self.languages: dict[str, int] = {code.strip("<|>"): token for code, token in codes.items()}
        self.languages |= {name: self.languages[c] for name, c in TO_LANGUAGE_CODE.items() if c in self.languages}
        self.tasks: dict[str, int] = generation.task_to_id if self.multilingual else {"transcribe": -1}
        self.default_language, self.default_task = language, task
        self.length = 4 if self.multilingual else 2
        self.language_token(None)
        self.task_token(None)

    def language_token(self, language: str | None) -> int | None:
        """Takes codes, locales and English names: zh, zh-CN, Chinese. None if there is no language to go by."""
        if not (given := language or self.default_language):
            return None
        key = re.split("[-_]", given.strip("<|>").lower())[0]
        if key not in self.languages:
            where = "the data's language" if language else "model.language"
            raise UserError(f"This Whisper model does not know {where} '{given}'. {suggest(key, self.languages)}")
        return self.languages[key]

    def task_token(self, task: str | None) -> int:
        if (name := (task or self.default_task).lower()) not in self.tasks:
            raise UserError(f"This Whisper model has no task '{name}'. {suggest(name, self.tasks)}")
        return self.tasks[name]

    def of(self, utterance: Utterance, detected: int | None = None) -> list[int]:
        if not self.multilingual:
            return [self.start, self.no_timestamps]
        language = self.language_token(utterance.language) or detected or self.languages["en"]  # a filler has none
        return [self.start, language, self.task_token(utterance.task), self.no_timestamps]
