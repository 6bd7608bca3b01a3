"""The tokens before a Whisper transcript: start, language, task and "no timestamps"."""

from collections.abc import Collection, Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance
from asr_train.models.language import LanguageRule

# The usual codes of languages that Whisper has under others.
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he", "cmn": "zh"}


def is_multilingual(generation: Any) -> bool:
    return bool(vars(generation).get("is_multilingual"))


class Prefixes:
    """Builds the prefix of each row, from the model's generation config."""

    def __init__(self, generation: Any, language: str | None, task: str, language_map: Mapping[str, str]) -> None:
        self.start = generation.decoder_start_token_id
        self.no_timestamps = generation.no_timestamps_token_id
        self.multilingual = is_multilingual(generation)
        # An English model's prefix holds neither a language nor a task.
        self.length = 2
        self.tokens = {"en": -1}
        self.tasks = {"transcribe": -1}
        if self.multilingual:
            self.length = 4
            self.tokens = {_key(code): token for code, token in generation.lang_to_id.items()}
            self.tasks = generation.task_to_id
        self.codes = {token: code for code, token in self.tokens.items()}
        self._codes_by_name = _codes_by_name(self.tokens)
        self._codes_by_name |= {_key(name): self._mapped_code(target) for name, target in language_map.items()}
        self.languages = LanguageRule(self._code, language, names=self._codes_by_name, is_needed=self.multilingual)
        self.default_task = task
        self.task_token(None)

    def language_token(self, language: str | None) -> int | None:
        """The token for a row in this language. None if its language must be detected."""
        code = self.languages.choose(language)
        if code is None:
            return None
        return self.tokens[code]

    def task_token(self, task: str | None) -> int:
        name = (task or self.default_task).lower()
        if name not in self.tasks:
            raise UserError(f"This Whisper model has no task '{name}'. {suggest(name, self.tasks)}")
        return self.tasks[name]

    def of(self, utterance: Utterance, detected: int | None = None, timed: bool = False) -> list[int]:
        tokens = [self.start]
        if self.multilingual:
            code = self.languages.choose(utterance.language, self.codes.get(detected or -1))
            tokens.append(self.tokens[code or "en"])  # a filler has no language
            tokens.append(self.task_token(utterance.task))
        if not timed:
            tokens.append(self.no_timestamps)
        return tokens

    def _code(self, language: str) -> str | None:
        """Whisper's code for a code, a locale or an English name: zh, zh-CN, Chinese."""
        key = _key(language)
        return self._codes_by_name.get(key) or self._codes_by_name.get(key.partition("-")[0])

    def _mapped_code(self, language: str) -> str:
        code = self._code(language)
        if code is None:
            advice = suggest(_key(language), self._codes_by_name)
            raise UserError(f"This model does not know model.language_map's '{language}'. {advice}")
        return code


def _codes_by_name(codes: Collection[str]) -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    other_names = {name: code for name, code in (TO_LANGUAGE_CODE | _OTHER_CODES).items() if code in codes}
    return {code: code for code in codes} | other_names


def _key(language: str) -> str:
    return language.strip("<|>").lower().replace("_", "-")
