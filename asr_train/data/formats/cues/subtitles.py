"""SRT and WebVTT, without what is there only for the screen."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import pysubs2
from pysubs2.formats.subrip import SubripFormat
from pysubs2.formats.webvtt import WebVTTFormat

from asr_train.core.errors import UserError
from asr_train.data.formats.cues.cue import SLIGHT_OVERLAP, Cue
from asr_train.data.formats.cues.speakers import without_speakers
from asr_train.data.formats.text_files import all_lines, line_error
from asr_train.text.scripts import join

_TIMING = re.compile(r"-->|^\s*\d+:[\d:]+[.,]\d+\s*\S{1,3}\s*\d+:[\d:.,]+\s*$")  # also with a damaged arrow
_NO_CUE = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_WORD_TIME = re.compile(r"<[\d:.]{9,12}>")
_MARKUP = re.compile(r"<rt>[^<]*</rt>|</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f]")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")


def srt(path: Path) -> list[Cue]:
    return _cues(path, "srt")


def vtt(path: Path) -> list[Cue]:
    return _cues(path, "vtt")


def _cues(path: Path, kind: str) -> list[Cue]:
    lines = [(number, line.rstrip("\n")) for number, line in all_lines(path)]
    blocks = list(_blocks(path, lines, kind))
    if not blocks and any(line.strip() not in ("", "WEBVTT") for _, line in lines):
        raise UserError(f"{path} holds no subtitles: no line has two times, such as 00:00:01,000 --> 00:00:02,500.")
    texts = _unrolled([[plain for line in block if (plain := _plain(line))] for _, _, block in blocks])
    cues = []
    for (start, end, block), spoken in zip(blocks, without_speakers(texts), strict=True):
        speakers = spoken.speakers | set(_VOICE.findall(" ".join(block)))
        text = join(spoken.lines)
        if text:
            cues.append(Cue(start, end, text, speakers.pop().strip() if len(speakers) == 1 else None))
    return _without_lingering(cues)


def _unrolled(texts: list[list[str]]) -> list[list[str]]:
    """Automatic captions may scroll, so that each cue starts with the last line of the one before."""
    repeats = [bool(own) and own[:1] == before[-1:] for before, own in zip([[], *texts], texts, strict=False)]
    scrolled = [repeat for repeat, own in zip(repeats, texts, strict=True) if len(own) > 1]
    if sum(scrolled) <= max(len(scrolled) / 2, 1):
        return texts
    return [own[1:] if repeat else own for repeat, own in zip(repeats, texts, strict=True)]


def _without_lingering(cues: list[Cue]) -> list[Cue]:
    """Automatic captions may also keep each line on the screen while the next is said."""
    lingers = [one.start < after.start < (one.end or 0) - SLIGHT_OVERLAP for one, after in pairwise(cues)]
    if sum(lingers) <= max(len(lingers) / 2, 2):
        return cues
    pairs = zip(lingers, pairwise(cues), strict=True)
    return [*(one._replace(end=after.start) if is_late else one for is_late, (one, after) in pairs), cues[-1]]


def _blocks(path: Path, lines: list[tuple[int, str]], kind: str) -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's times and lines. pysubs2 is given one timing line at a time, since it takes a broken one for text."""
    starts = [place for place, (_, line) in enumerate(lines) if _TIMING.search(line)]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        number, timing = lines[start]
        if not any(len(each.TIMESTAMP.findall(timing)) == 2 for each in (SubripFormat, WebVTTFormat)):
            raise line_error(path, number, f"expected two times, as in 00:00:01,000 --> 00:00:02,500: {timing[:60]!r}")
        has_hours = len(SubripFormat.TIMESTAMP.findall(timing)) == 2
        (event,) = pysubs2.SSAFile.from_string(timing, "srt" if has_hours else "vtt")
        if event.end < event.start:
            raise line_error(path, number, "the cue ends before it starts")
        block = [line for _, line in lines[start + 1 : end]]
        has_name = len(block) > 1 and not block[-2].strip() and kind == "vtt"
        if end < len(lines) and block and (has_name or block[-1].strip().isdecimal()):  # that of the next cue
            block.pop()
        comments = (n for n in range(1, len(block)) if kind == "vtt" and not block[n - 1] and _NO_CUE.match(block[n]))
        yield event.start / 1000, event.end / 1000, block[: next(comments, None)]


def _plain(line: str) -> str:
    text = html.unescape(_MARKUP.sub("", _WORD_TIME.sub("", line.replace("\\N", " ").replace("<br>", " "))))
    return " ".join(text.split())
