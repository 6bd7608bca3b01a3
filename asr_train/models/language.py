"""The one rule by which a model is told the language of a row."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest

logger = logging.getLogger(__name__)


def model_language(config: Any, state: Mapping[str, Any]) -> str | None:
    """A model's own language: its setting `language`, or else the one that its run found."""
    return vars(config).get("language") or state.get("language")


class LanguageRule:
    """Chooses the language of each row for one model, and checks those of a data set."""

    def __init__(
        self,
        as_known: Callable[[str], str | None],
        default: str | None,
        names: Collection[str] = (),
        is_needed: bool = False,
        assumed: str | None = None,
    ) -> None:
        """`as_known` gives a language as the model spells it, or None. `names` are suggested for an unknown one.

        `default` is the model's own language, which that of a command replaces. `is_needed` says that training needs
        a language. `assumed` is for a model that must be told one, and cannot detect it.
        """
        self.as_known = as_known
        self.default = default
        self.names = names
        self.is_needed = is_needed
        self.assumed = assumed
        self._warned_of: set[str | None] = set()
        if default and not as_known(default):
            raise UserError(f"This model does not know the language '{default}'. {self._advice(default)}")

    def choose(self, row: str | None, detected: str | None = None) -> str | None:
        """The language as the model spells it: the row's, then the model's own, then the detected one.

        The model's own also stands in for a language that it does not know.
        """
        if row:
            known = self.as_known(row)
            if known:
                return known
        if self.default:
            return self.as_known(self.default)
        if row:
            raise UserError(
                f"This model does not know the data's language '{row}'. {self._advice(row)} "
                "Or name a related one to stand in for it, with model.language or --language."
            )
        return detected or self.assumed

    def check(self, languages: Collection[str | None], training: bool) -> None:
        """Refuses the languages of a data set, or warns of them. None stands for rows without one."""
        for language in sorted(filter(None, languages)):
            self.choose(language)
            if not self.as_known(language):
                self._warn_once(language, f"This model does not know '{language}', so {self.default} stands in for it.")
        if self.default or None not in languages:
            return
        if training and self.is_needed:
            raise UserError(
                "Some utterances have no language, and this model is trained with one. "
                "Set model.language to the one that they are in, such as en or zh."
            )
        if self.assumed:
            message = f"This model must be told the language, so {self.assumed} is assumed. --language names another."
            self._warn_once(None, message)

    def _warn_once(self, language: str | None, message: str) -> None:
        if language not in self._warned_of:
            self._warned_of.add(language)
            logger.warning("%s", message)

    def _advice(self, language: str) -> str:
        if not self.names:
            return "Name one that its model card lists."
        return suggest(language.lower().replace("_", "-").partition("-")[0], self.names)
