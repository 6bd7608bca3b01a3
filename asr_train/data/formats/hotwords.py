"""Reads a file of hotwords."""

import re
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.data.formats.text_files import line_error, lines

MOST_PHRASES = 10_000
MOST_CHARACTERS = 100
_WITH_A_WEIGHT = re.compile(r".*(\D:|\t)\s*[-+]?[\d.]+")
_A_LIST = re.compile(r"[^,;，、]*([,;，、][^,;，、]*){2}|.*(?:[;，、\t]|\D,\S|,[^\d\s])")  # but not Smith, Jo or 1,000


def read_hotwords(path: str) -> list[str]:
    """The distinct phrases in a file that has one on each line."""
    file = Path(path)
    phrases: list[str] = []
    if not file.is_file():
        raise UserError(f"There is no file at {path}. Write one, with a hotword or term on each line.")
    for number, line in lines(file):
        phrases.append(checked_phrase(line, file, number, len(phrases)))
    if not phrases:
        raise UserError(f"{path} has no hotwords. Write a phrase on each line.")
    return list(dict.fromkeys(phrases))


def checked_phrase(text: str, file: Path, line: int | str, earlier: int) -> str:
    """The phrase in that place of a file, which has had so many before it."""
    if _WITH_A_WEIGHT.fullmatch(text[-MOST_CHARACTERS:]):
        raise line_error(file, line, "a phrase has no weight of its own. Remove it, and use --hotword-weight")
    if _A_LIST.match(text.strip()[:MOST_CHARACTERS]) or text.lstrip().startswith("#"):
        raise line_error(file, line, "this looks like a list or a comment. Put just one phrase on each line")
    phrase = " ".join(text.split())
    if not 0 < len(phrase) <= MOST_CHARACTERS:
        raise line_error(file, line, f"a phrase may have 1 to {MOST_CHARACTERS} characters. Put one on each line")
    if earlier >= MOST_PHRASES:
        raise UserError(f"{file} has more than {MOST_PHRASES:,} hotwords. Keep those that the model misses.")
    return phrase
