"""Subtitles, without what is there only for the screen."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import pysubs2
from pysubs2.formats.subrip import SubripFormat

from asr_train.core.errors import UserError
from asr_train.data.formats import text_files
from asr_train.data.formats.source import DataSource
from asr_train.data.formats.text_files import line_error
from asr_train.data.formats.timed.cues import SLIGHT_OVERLAP, Cue, visible, without_speakers
from asr_train.storage.paths import DataPath
from asr_train.text.scripts import join

_CLOCK = r"\d+:[\d:]+[.,]\d+"
TIMING = re.compile(rf"\s*\d+:[\d:.,]+\s*-->|\s*\S?{_CLOCK}\s*(?:-->|\S{{1,3}}\s*\d+:[\d:.,]+\s*$)|.*-->\s*{_CLOCK}")
_NO_CUE = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_WORD_TIME = re.compile(r"<[\d:.]{9,12}>")
# Only the tags that subtitles have, since a<b and b>c is speech.
_MARKUP = re.compile(
    r"<rt>[^<]*</rt>|<[\d:.]{9,12}>|\{\\[^{}]*\}|</?(?:[ibusc]|v|em|strong|ruby|lang|font|span|p)(?:\.[^\s<>]*)? ?>"
    r"|<(?:v(?:\.[^\s<>]*)?|lang)\s[^<>]*>|<(?:[ibup]|font|span)\s[\w-]+=[^<>]*>|\[SPEAKER_TURN\]",
    re.IGNORECASE,
)
_LINE_BREAK = re.compile(r"\\[Nn]|<br ?/?>", re.IGNORECASE)
_LONGEST_PAUSE = 10.0  # seconds between two words that are highlighted in turn


class Subtitle(NamedTuple):
    start: float
    end: float
    lines: list[str]  # with their markup


def srt(source: DataSource) -> list[Cue]:
    return cues_of(_subtitles(source.path, is_vtt=False))


def vtt(source: DataSource) -> list[Cue]:
    return cues_of(_subtitles(source.path, is_vtt=True))


def cues_of(shown: Iterable[Subtitle]) -> list[Cue]:
    subtitles = _without_highlighting(shown)
    texts = _unscrolled([_without_markup(subtitle.lines) for subtitle in subtitles])
    cues = []
    for subtitle, spoken in zip(subtitles, without_speakers(texts), strict=True):
        speakers = spoken.speakers | set(_VOICE.findall(" ".join(subtitle.lines)))
        speaker = None
        if len(speakers) == 1:
            speaker = speakers.pop().strip()
        text = join(spoken.lines)
        if text:
            cues.append(Cue(subtitle.start, subtitle.end, text, speaker))
    return _without_lingering(_without_growing(cues))


def _subtitles(path: DataPath, is_vtt: bool) -> Iterator[Subtitle]:
    lines = [line.rstrip("\n") for _, line in text_files.all_lines(path)]
    if len(lines) > 2 and not any(lines[1::2]):  # each line ends in CR CR LF
        lines = lines[::2]
    timings = [place for place, line in enumerate(lines) if TIMING.match(line[:200])]
    if not timings and any(line.strip() not in ("", "WEBVTT") for line in lines):
        raise UserError(f"{path} holds no subtitles: no line has two times, such as 00:00:01,000 --> 00:00:02,500.")
    for place, next_place in pairwise([*timings, len(lines)]):
        start, end = _subtitle_times(path, place + 1, lines[place])
        block = lines[place + 1 : next_place]
        if next_place < len(lines) and block:
            ends_with_a_name = is_vtt and len(block) > 1 and not block[-2].strip()
            if ends_with_a_name or block[-1].strip().isdecimal():
                block.pop()  # the name or number of the next cue
        if is_vtt:
            block = _before_comments(block)
        yield Subtitle(start, end, block)


def _subtitle_times(path: DataPath, number: int, timing: str) -> tuple[float, float]:
    """A cue's start and end. pysubs2 is given one timing line at a time, since it takes a broken one for text."""
    kind = "vtt"  # whose times need no hours
    if len(SubripFormat.TIMESTAMP.findall(timing)) == 2:
        kind = "srt"
    try:
        (event,) = pysubs2.SSAFile.from_string(timing, kind)
    except ValueError:
        message = f"expected two times, as in 00:00:01,000 --> 00:00:02,500: {timing[:60]!r}"
        raise line_error(path, number, message) from None
    if event.end < event.start:
        raise line_error(path, number, "the cue ends before it starts")
    return event.start / 1000, event.end / 1000


def _before_comments(block: list[str]) -> list[str]:
    for place in range(1, len(block)):
        if not block[place - 1] and _NO_CUE.match(block[place]):
            return block[:place]
    return block


def _without_markup(lines: list[str]) -> list[str]:
    plain = []
    for line in lines:
        text = _MARKUP.sub("", _LINE_BREAK.sub(" ", line))
        words = visible(html.unescape(text)).split()
        if words:
            plain.append(" ".join(words))
    return plain


def _without_highlighting(subtitles: Iterable[Subtitle]) -> list[Subtitle]:
    """Joins the cues that show one text again and again, each time with a later word marked."""
    found: list[Subtitle] = []
    reached = -1  # where the mark began in the last cue that had one
    for subtitle in subtitles:
        marked = _start_of_the_mark(subtitle)
        last = found[-1] if found else None
        is_same = last and _without_markup(last.lines) == _without_markup(subtitle.lines)
        is_a_pause = last and marked < 0 <= reached and subtitle.start == last.end  # which shows it without a mark
        if last and is_same and (marked > reached or is_a_pause) and subtitle.start - last.end < _LONGEST_PAUSE:
            found[-1] = last._replace(end=subtitle.end)
            reached = max(reached, marked)
        else:
            found.append(subtitle)
            reached = marked
    return found


def _start_of_the_mark(subtitle: Subtitle) -> int:
    """Where a part of the text is set apart by markup, or -1 if none is."""
    text = " ".join(subtitle.lines)
    pieces = _MARKUP.split(text)
    if _WORD_TIME.search(text) or sum(bool(piece.strip()) for piece in pieces) < 2:
        return -1
    return len(pieces[0])


def _unscrolled(texts: list[list[str]]) -> list[list[str]]:
    """Undoes the scrolling of automatic captions, in which each cue starts with the last line of the one before."""
    repeats = [bool(lines) and lines[:1] == before[-1:] for before, lines in pairwise([[], *texts])]
    scrolled = [repeat for repeat, lines in zip(repeats, texts, strict=True) if len(lines) > 1]
    if sum(scrolled) <= max(len(scrolled) / 2, 1):
        return texts
    return [lines[1:] if repeat else lines for repeat, lines in zip(repeats, texts, strict=True)]


def _without_growing(cues: list[Cue]) -> list[Cue]:
    """Joins the cues of captions in which most repeat the one before, with a word more."""
    grows = [cue.text.startswith(f"{before.text} ") and cue.start == before.end for before, cue in pairwise(cues)]
    if 2 * sum(grows) <= len(grows):
        return cues
    found = cues[:1]
    for cue, has_grown in zip(cues[1:], grows, strict=True):
        found.append(cue._replace(start=found.pop().start) if has_grown else cue)
    return found


def _without_lingering(cues: list[Cue]) -> list[Cue]:
    """Ends each cue where the next starts, if the captions keep most lines on the screen while the next is said."""
    lingering = [
        place
        for place, (cue, following) in enumerate(pairwise(cues))
        if cue.start < following.start < (cue.end or 0) - SLIGHT_OVERLAP
    ]
    if len(lingering) <= max((len(cues) - 1) / 2, 2):
        return cues
    shortened = list(cues)
    for place in lingering:
        shortened[place] = cues[place]._replace(end=cues[place + 1].start)
    return shortened
