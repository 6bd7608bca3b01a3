"""Errors that are the user's to mend, and phrases for messages."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class UserError(Exception):
    """A mistake in config, data or set-up. Shown without a traceback, with exit status 2."""

    status = 2


class Disagreement(UserError):
    """A result that has failed its own check, though nothing that the user gave is at fault."""

    status = 1


class UntrustedCode(UserError):
    """Loading something stored would run code that it names, and the user has not allowed that."""

    def __init__(
        self, source: object, code: str, remedy: str = "pass --trust-code (in Python, trust_code=True)"
    ) -> None:
        super().__init__(f"Loading {source} would import and run {code}. If you trust it, {remedy}.")
        self.source = source
        self.code = code


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {some(choices, 30)}."


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    hours = f"{seconds / 3600:.2f} hours"
    if seconds < 360:
        return f"{hours} ({seconds:.1f} s)"
    return hours


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package '{error.name}', which is not installed. "
            f"In a checkout of asr_train, run: pip install '.[{extra}]'"
        ) from error
