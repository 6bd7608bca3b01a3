"""Errors that are the user's to mend, and phrases for messages."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class UserError(Exception):
    """A mistake in config, data or set-up. Shown without a traceback, with exit status 2."""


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
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.2f} hours" + (f" ({seconds:.1f} s)" if seconds < 360 else "")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package '{error.name}', which is not installed. "
            f"In a checkout of asr_train, run: pip install '.[{extra}]'"
        ) from error
