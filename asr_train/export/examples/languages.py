"""The model's rule for the language, in the example programs: the user's, then the model's own, then detection."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from asr_train.models.detection import is_clearly_foreign, likeliest, preference_for
from asr_train.text.locales import closest_locale

AUTO = "auto"

Detect = Callable[[], Mapping[str, float]]  # gives each language's log-probability


def add_language_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", metavar="CODE", help="such as de, or `auto` (default: as the model decides)")


def language_for_a_graph(decoding: dict[str, Any], named: str | None) -> str | None:
    """The language to tell a runtime whose graph has the model's own rule in it. None leaves it to that rule."""
    if named in (None, AUTO):
        return None
    if not decoding["language"]:
        raise SystemExit("This model is not told a language. Leave that option out. A Parakeet takes it in `export`.")
    return LanguageChoice(decoding, named).language


def language_for_a_transducer(decoding: dict[str, Any], named: str | None) -> str | None:
    """The language as a transducer that is told one spells it. None leaves it to the model."""
    if not decoding["language"]:
        return None
    language = LanguageChoice(decoding, named).language
    names = decoding["head"]["known_languages"]
    known = language and closest_locale(names, language)
    if language and not known:
        raise SystemExit(f"This model does not know '{language}'. It knows {', '.join(names)}.")
    return known


class LanguageChoice:
    """The language of one clip, for a model that is told one. It is chosen once, and holds for any part of the clip."""

    def __init__(self, decoding: dict[str, Any], named: str | None) -> None:
        """`named` is the user's language."""
        rule = decoding["language"]
        self.detectable: list[str] = rule["detectable"]
        self.preferred = None
        self.language = named
        if named == AUTO:
            self.language = rule["assumed"]
        elif named is None and rule["is_prior"]:
            self.preferred = rule["own"]
        elif named is None:
            self.language = rule["own"] or rule["assumed"]
        elif self.detectable and named not in self.detectable:
            raise SystemExit(f"This model does not know '{named}'. It knows {', '.join(self.detectable)}.")

    def choose(self, detect: Detect) -> str | None:
        if self.detectable and not self.language:
            scores = detect()
            self.language = likeliest({code: scores[code] for code in self.detectable}, preference_for(self.preferred))
        return self.language


class _Found(Protocol):
    @property
    def tokens(self) -> list[int]: ...
    @property
    def log_probability(self) -> float: ...


Found = TypeVar("Found", bound=_Found)


class ScriptRule:
    """Holds a model that cannot be told a language to the script of its own one."""

    def __init__(self, decoding: dict[str, Any], named: str | None = None) -> None:
        self.script = decoding["script"]
        self.is_strict = named is not None
        if named == AUTO or decoding["language"]:
            self.script = None
        elif named and not (self.script and named == self.script["language"]):
            raise SystemExit(
                f"This model is not told a language, and has no rule for '{named}'. Leave that option out."
            )

    def search(self, search: Callable[[Sequence[int]], Found]) -> Found:
        """`search` takes the tokens that are banned. Its log-probability is that of the model without the ban."""
        free = search(())
        if not self.script:
            return free
        banned = self.script["foreign"]
        is_strict = self.is_strict
        if set(free.tokens).isdisjoint(banned):
            if not self._is_mostly_borrowed(free.tokens):
                return free
            banned = banned + self.script["borrowed"]
            is_strict = False
        held = search(banned)
        if not is_strict and is_clearly_foreign(free.log_probability, held.log_probability, len(free.tokens)):
            return free
        return held

    def _is_mostly_borrowed(self, tokens: list[int]) -> bool:
        borrowed = set(self.script["borrowed"])
        without_letters = set(self.script["without_letters"])
        with_letters = [token for token in tokens if token not in without_letters]
        return 2 * sum(token in borrowed for token in with_letters) > len(with_letters)
