"""A piece of a recording's transcript, and what is done about pieces that overlap."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.data.formats import text_files
from asr_train.data.formats.cues.speakers import without_speakers
from asr_train.text.scripts import join

MAX_BYTES = 1 << 26
SLIGHT_OVERLAP = 0.5  # seconds
_TIME_MARK = re.compile(r"^[\[(]\d+:[\d:.,]+[\])]\s*")


class Cue(NamedTuple):
    start: float
    end: float | None  # None: the end of the recording
    text: str
    speaker: str | None = None
    language: str | None = None
    channel: int | None = None
    recording: str | None = None  # its stem, in a file that names it


def require_small(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MB, which is too much for a transcript. Split it.")


def plain_text(path: Path) -> list[Cue]:
    """One cue for the whole recording. Its lines are kept, since `align` likes to cut at their ends."""
    with text_files.open_text(path) as file:
        text = text_files.read_text(path, file.read, MAX_BYTES + 1, 1)
    lines = [[spoken] for line in text.splitlines() if (spoken := _TIME_MARK.sub("", line.strip()))]
    if len(lines) > 1:  # one line is no dialogue
        lines = [each.lines for each in without_speakers(lines)]
    return [Cue(0, None, "\n".join(line for own in lines for line in own))]


def without_overlaps(cues: Iterable[Cue]) -> list[Cue]:
    """In order of time. A slight overlap is shared out. Cues that overlap more become one, since both are heard."""
    found: list[Cue] = []
    for cue in sorted(cues, key=lambda cue: (cue.recording or "", cue.channel or 0, cue.start)):
        last = found[-1] if found and (found[-1].recording, found[-1].channel) == (cue.recording, cue.channel) else None
        if not last or last.end is None or cue.end is None or cue.start >= last.end:
            found.append(cue)
        elif last.end - cue.start <= min(SLIGHT_OVERLAP, (last.end - last.start) / 2, (cue.end - cue.start) / 2):
            middle = round((last.end + cue.start) / 2, 3)
            found[-1:] = last._replace(end=middle), cue._replace(start=middle)
        else:
            is_repeat = (cue.text, cue.speaker) == (last.text, last.speaker)
            found[-1] = last._replace(
                end=max(last.end, cue.end),
                text=last.text if is_repeat else join([last.text, cue.text]),
                speaker=last.speaker if last.speaker == cue.speaker else None,
            )
    return found
