"""What is shown on a terminal: whether a progress bar is worth drawing, and text, tables and figures to read."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from asr_train.core.utterance import SAMPLE_RATE

RELAYED_TO_SCREEN = "ASR_TRAIN_PROGRESS_BAR"  # set by a parent process that passes our output on to a screen
_AUDIO_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"


def shows_progress() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    if sys.stderr.isatty() or in_notebook or RELAYED_TO_SCREEN in os.environ:
        return True
    # With one process, `accelerate launch` passes our standard error through a pipe, so its own is what counts.
    launchers = Path(f"/proc/{os.getppid()}/fd/2")
    return "ACCELERATE_DYNAMO_MODE" in os.environ and os.path.realpath(launchers).startswith(("/dev/pts/", "/dev/tty"))


@contextmanager
def audio_progress(seconds: float, is_wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Draws a bar for so much audio, and yields the function that is told of each number of samples that are done."""
    from tqdm import tqdm

    is_shown = is_wanted and shows_progress() and seconds > 0
    with tqdm(total=seconds, bar_format=_AUDIO_BAR, disable=not is_shown, delay=1) as bar:

        def advance(samples: int) -> None:
            bar.update(min(samples / SAMPLE_RATE, seconds - bar.n))

        yield advance


@contextmanager
def hidden_library_output() -> Iterator[None]:
    """Hides what compiled code writes to standard error, past `sys.stderr`."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def printable(text: str) -> str:
    """Users' text for the screen, without characters that a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def quoted(text: str | None, most: int = 100) -> str:
    """A transcript for the screen, cut to a line."""
    text = printable((text or "")[: most + 1])
    if len(text) <= most:
        return f'"{text}"'
    return f'"{text[:most]}..."'


def rounded(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.2f}"


def aligned(rows: list[list[str]], left: int = 1) -> list[str]:
    """A table's lines. The first `left` columns hold text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        texts = map(str.ljust, row[:left], widths[:left])
        numbers = map(str.rjust, row[left:], widths[left:])
        lines.append("  ".join([*texts, *numbers]).rstrip())
    return lines


class Table(NamedTuple):
    rows: list[list[str]]  # the first is the heading
    texts: int  # how many of its columns hold text and no numbers


def as_text(parts: Iterable[str | Table | None]) -> str:
    """Sentences and tables for the screen. A cell at the left that only repeats the one above is left empty."""
    lines = []
    for part in parts:
        if isinstance(part, Table):
            rows = [list(row) for row in part.rows]
            for row, above in zip(rows[2:], part.rows[1:], strict=False):
                if part.texts > 1 and row[0] == above[0]:
                    row[0] = ""
            lines += aligned(rows, part.texts)
        elif part or (part == "" and lines[-1]):
            lines.append(part)
    return "\n".join(map(printable, lines)).strip("\n")


def size(count: float) -> str:
    """A count of bytes in MB or GB."""
    if count >= 999.5e6:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:.3g} MB"


def rough_time(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    if seconds >= 10:
        return f"{seconds:.0f} s"
    return f"{seconds:.2g} s"
