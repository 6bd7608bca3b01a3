"""Lines of `ID<TAB>text`, as `transcribe` prints them. An ID that would break its line is written as a JSON string."""

import json
import re
from contextlib import suppress

from asr_train.storage.outputs import Kind

TRANSCRIPTS = Kind("a file of transcripts", rb"(?:[^\0-\x1f]+\t[^\0-\x1f]*\n)++\Z")

# Controls, line ends, bytes that are not UTF-8, space at an end, and a start that would be taken for a BOM or JSON.
_UNSAFE = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]|\A(?:[\s\ufeff{]|\[\s*[\[\]{])|\s\Z")


def id_line(key: str, text: str) -> str:
    return f"{written_id(key)}\t{' '.join(text.split())}\n"


def written_id(key: str) -> str:
    if _needs_quotes(key):
        return json.dumps(key)
    return key


def read_id(cell: str) -> str:
    """Undoes `written_id`. Any other quotes are part of the ID."""
    if cell.startswith('"'):
        with suppress(ValueError):
            key = json.loads(cell)
            if _needs_quotes(key):
                return key
    return cell


def _needs_quotes(key: str) -> bool:
    return _UNSAFE.search(key) is not None or read_id(key) != key
