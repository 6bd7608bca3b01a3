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
        if _WITH_A_WEIGHT.fullmatch(line[-MOST_CHARACTERS:]):
            raise line_error(file, number, "a phrase has no weight of its own. Remove it, and use --hotword-weight")
        if _A_LIST.match(line[:MOST_CHARACTERS]) or line.lstrip().startswith("#"):
            raise line_error(file, number, "this looks like a list or a comment. Put just one phrase on each line")
        phrase = " ".join(line.split())
        if len(phrase) > MOST_CHARACTERS:
            raise line_error(file, number, f"a phrase may have {MOST_CHARACTERS} characters. Put one on each line")
        if len(phrases) == MOST_PHRASES:
            raise UserError(f"{path} has more than {MOST_PHRASES:,} hotwords. Keep those that the model misses.")
        phrases.append(phrase)
    if not phrases:
        raise UserError(f"{path} has no hotwords. Write a phrase on each line.")
    return list(dict.fromkeys(phrases))
