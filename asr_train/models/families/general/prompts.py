"""Asks a model's own processor for a clip's features and its prompt."""

import inspect
import logging
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import PLAIN_REQUEST, Request
from asr_train.models.families.general.clips import SHORTEST
from asr_train.models.families.general.quirks import Quirks

logger = logging.getLogger(__name__)

_REQUEST = "apply_transcription_request"
LANGUAGE_ARGUMENTS = ("language", "source_language")
_ASSUMED = "en"  # by a model that must be told some language


class Prompter:
    def __init__(self, processor: Any, quirks: Quirks, language: str | None = None) -> None:
        """`language` is for utterances that have none, or one that the model does not know."""
        self.processor = processor
        self.quirks = quirks
        self.language = language
        self.has_request = hasattr(processor, _REQUEST)
        self.method = _REQUEST if self.has_request else PLAIN_REQUEST.method
        usual = (
            {"return_tensors": "pt"} if self.has_request else PLAIN_REQUEST.options | {"return_attention_mask": True}
        )
        self.options = usual | dict(quirks.options)
        parameters = inspect.signature(getattr(processor, self.method)).parameters
        self.language_argument = next((name for name in LANGUAGE_ARGUMENTS if name in parameters), None)
        self.assumes = bool(self.language_argument and parameters[self.language_argument].default is not None)
        self.takes_prompt = "prompt" in parameters
        self.needs_language = self.assumes or quirks.answer_after is not None
        self._known: dict[str, str | None] = {}
        self._warned: set[str | None] = set()

    def request(self, language: str | None = None, prompt: str | None = None) -> Request:
        options = self.options | ({"prompt": prompt} if prompt and self.takes_prompt else {})
        if self.language_argument:
            told = self._as_known(language) or self._as_known(self.language) or (_ASSUMED if self.assumes else None)
            options |= {self.language_argument: told} if told else {}
        return Request(self.method, options, self.quirks.answer_after)

    def check(self, languages: Collection[str | None], training: bool) -> None:
        if not self.language_argument:
            return
        if self.language and not self._as_known(self.language):
            raise UserError(
                f"This model does not know the language '{self.language}'. Name one that its model card lists."
            )
        unknown = {each for each in languages if each and not self._as_known(each)}
        if unknown and not self.language:
            raise UserError(
                f"This model does not know the language '{min(unknown)}'. Name one that is to stand in for it, with "
                "model.language or --language."
            )
        lacks_one = None in languages and not self.language
        if lacks_one and training and self.needs_language:
            raise UserError(
                "Some utterances have no language, and this model is trained with one. "
                "Set model.language to the one that they are in, such as en or zh."
            )
        for each in sorted(unknown - self._warned):
            logger.warning("This model does not know '%s', so %s stands in for it.", each, self.language)
        if lacks_one and self.assumes and None not in self._warned:
            logger.warning("This model must be told the language, so English is assumed. --language names another.")
        self._warned |= {*unknown, *[None] * lacks_one}

    def _as_known(self, language: str | None) -> str | None:
        """In a form that the processor accepts, such as zh for zh-CN."""
        if language and language not in self._known:
            forms = (language, re.split("[-_]", language)[0].lower())
            self._known[language] = next(filter(self._accepts, forms), None)
        if language:
            return self._known[language]
        return None

    def _accepts(self, language: str) -> bool:
        request = Request(self.method, self.options | {str(self.language_argument): language})
        try:
            with hub.quietly():
                request.inputs(self.processor, np.zeros(SHORTEST, np.float32))
        except ValueError:
            return False
        return True
