"""SRT and WebVTT, without what is there only for the screen."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pysubs2
from pysubs2.formats.subrip import SubripFormat
from pysubs2.formats.webvtt import WebVTTFormat

from asr_train.core.errors import UserError
from asr_train.data.manifests.cues.cue import Cue
from asr_train.data.manifests.text_files import all_lines, line_error
from asr_train.text.scripts import join

_TIMING = re.compile(r"-->|^\s*\d+:\d+[\d:.,]*\s*\S{1,3}\s*\d+:\d+[\d:.,]*\s*$")  # also with a damaged arrow
_NO_CUE = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_WORD_TIME = re.compile(r"<[\d:.]{9,12}>")
_MARKUP = re.compile(r"<rt>[^<]*</rt>|</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f]")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_TURN = re.compile(r"^(?:>>+|[-–—](?!\d))\s*")
_LABEL = re.compile(r"\[([^\[\]]{1,40})\]:\s*|([^\W\d][\w.'-]{0,20}(?: [\w.'-]{1,20}){0,2})(?::\s+|:$|：)")


def srt(path: Path) -> list[Cue]:
    return _cues(path, "srt")


def vtt(path: Path) -> list[Cue]:
    return _cues(path, "vtt")


def _cues(path: Path, kind: str) -> list[Cue]:
    lines = [(number, line.rstrip("\n")) for number, line in all_lines(path)]
    blocks = list(_blocks(path, lines, kind))
    if not blocks:
        raise UserError(f"{path} holds no subtitles: no line has two times, such as 00:00:01,000 --> 00:00:02,500.")
    rolls = any(_WORD_TIME.search(line) for _, line in lines)  # automatic captions, which show each line twice
    voices = [set(_VOICE.findall(" ".join(block))) for _, _, block in blocks]
    texts = [[plain for line in block if (plain := _plain(line))] for _, _, block in blocks]
    if rolls:
        texts = [own[own[:1] == before[-1:] :] for before, own in zip([[], *texts], texts, strict=False)]
    labels = Counter(found[2] for own in texts for line in own if (found := _LABEL.match(line)))
    cues = []
    for (start, end, _), speakers, own in zip(blocks, voices, texts, strict=True):
        for place, line in enumerate(own):
            if (found := _LABEL.match(line)) and _is_a_speaker(found, line, labels):
                speakers.add(found[1] or found[2])
                own[place] = line[found.end() :]
        if text := join(own):
            cues.append(Cue(start, end, text, speakers.pop().strip() if len(speakers) == 1 else None))
    return cues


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
    return _TURN.sub("", " ".join(text.split()))


def _is_a_speaker(found: re.Match[str], line: str, labels: Counter[str]) -> bool:
    """Words before a colon are a name if they stand out by their capitals, or look like one and come again."""
    if found[1]:
        return True
    name, rest = found[2], line[found.end() :]
    is_capitalised = all(not word[0].islower() for word in name.split())
    return (name.isupper() and rest != rest.upper()) or (is_capitalised and labels[name] > 1)
