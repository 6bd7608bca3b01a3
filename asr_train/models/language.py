"""The one rule for the language of a row: the call's, then the row's, then the model's, then detection.

A call's language replaces that of its rows as they are loaded, so a model sees only rows.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import build
from asr_train.text.languages import language_code

logger = logging.getLogger(__name__)

AUTO = "auto"  # as a language: detect it, whatever would come next in the rule


@dataclass(frozen=True)
class LanguageState:
    """What a run finds out about its languages. It is a part of the `state` in model.json."""

    language: str | None = None  # serves if the setting of that name is unset
    language_is_prior: bool = False  # whether the model's own language yields to a clear detection of another
    stand_ins: dict[str, str] = field(default_factory=dict)  # for each language that the model lacks, one that it has
    scripts: dict[str, list[str]] = field(default_factory=dict)  # by language: those of the training transcripts

    @classmethod
    def split_from(cls, state: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Its part of a model's state, and the rest."""
        rest = dict(state)
        own = {each.name: rest.pop(each.name) for each in fields(cls) if each.name in rest}
        return build(cls, own, "state"), rest

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}


def model_language(config: Any, state: Mapping[str, Any]) -> str | None:
    """A model's own language: its setting `language`, or else the one that its run found."""
    language = vars(config).get("language") or state.get("language")
    if language == AUTO:
        return None
    return language


class LanguageRule:
    """Chooses the language of each row for a model that is told one, and checks those of a data set."""

    def __init__(
        self,
        as_known: Callable[[str], str | None],
        names: Collection[str] = (),
        detects: bool = False,
        assumed: str | None = None,
    ) -> None:
        """`as_known` gives a language as the model spells it, or None. `names` are suggested for an unknown one.

        A model that `detects` has `language_scores`. `assumed` is for one that must be told a language, and cannot.
        """
        self._as_known = as_known
        self.names = names
        self.detects = detects
        self.assumed = assumed
        self.default: str | None = None  # the model's own language
        self.state = LanguageState()
        self._warned_of: set[str | None] = set()

    def adopt(self, default: str | None, state: LanguageState) -> None:
        """Takes the model's own language. One that the model lacks is accepted if a run can find a stand-in."""
        self.default = default
        self.state = state
        if default and not (self.detects and language_code(default)):
            self.require(default)

    def known(self, language: str | None) -> str | None:
        """The language, or its stand-in, as the model spells it. None if it has neither."""
        if not language or language == AUTO:
            return None
        code = language_code(language) or language
        stand_in = self.state.stand_ins.get(code)
        return self._as_known(language) or self._as_known(stand_in or code)

    def require(self, language: str) -> None:
        """Refuses a language that a call or a setting names, unless the model can go by it."""
        if language == AUTO:
            if self.assumed:
                raise UserError("This model cannot detect the language. Name it, such as en.")
        elif not self.known(language):
            raise UserError(f"This model does not know the language '{language}'. {self._advice(language)}")

    @property
    def preferred(self) -> str | None:
        """The model's own language as it spells it, if that is only a prior for detection."""
        if self.detects and self.state.language_is_prior:
            return self.known(self.default)
        return None

    def is_detected_already(self, language: str) -> bool:
        """Whether the run's start was found to detect this language, as the model spells it, in the training data."""
        return self.state.language_is_prior and language == self.known(self.default or self.state.language)

    def must_detect(self, row: str | None) -> bool:
        """Whether decoding detects the language of a row that has this one."""
        if not self.detects:
            return False
        if row:
            return row == AUTO
        return bool(self.preferred) or not self.default

    def choose(self, row: str | None) -> str | None:
        """The language as the model spells it: the row's, or the model's own. None if it is told none.

        The model's own also stands in for a language that it does not know.
        """
        if row == AUTO:
            return self.assumed
        chosen = self.known(row) or self.known(self.default)
        if row and not chosen:
            raise UserError(
                f"This model does not know the data's language '{row}'. {self._advice(row)} "
                "Or name a related one to stand in for it, with model.language or --language."
            )
        return chosen or self.assumed

    def check(self, languages: Collection[str | None], training: bool) -> None:
        """Refuses the languages of a data set, or warns of them. None stands for rows without one."""
        if self.default:
            self.require(self.default)
        for language in sorted(filter(None, languages)):
            self.choose(language)
            if language != AUTO and not self.known(language):
                self._warn_once(language, f"This model does not know '{language}', so {self.default} stands in for it.")
        if self.default or None not in languages or not self.assumed:
            return
        if training:
            raise UserError(
                "Some utterances have no language, and this model can neither do without one nor detect it. "
                "Set model.language to the one that they are in, such as en or zh."
            )
        message = f"This model must be told the language, so {self.assumed} is assumed. --language names another."
        self._warn_once(None, message)

    def _warn_once(self, language: str | None, message: str) -> None:
        if language not in self._warned_of:
            self._warned_of.add(language)
            logger.warning("%s", message)

    def _advice(self, language: str) -> str:
        if not self.names:
            return "Name one that its model card lists."
        without_regions = {name.partition("-")[0] for name in self.names}
        plain = filter(str.islower, without_regions)  # and not Nemotron's "enGB"
        return suggest(language.lower().replace("_", "-").partition("-")[0], plain)
