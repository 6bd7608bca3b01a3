"""Parses a recording's transcript into cues, and mends overlaps and speakers' names in them.

Each kind of file is a function from a path to cues.
"""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pysubs2
from praatio import textgrid as praat
from praatio.utilities.errors import PraatioException
from pysubs2.formats.subrip import SubripFormat
from pysubs2.formats.webvtt import WebVTTFormat

from asr_train.core.errors import UserError
from asr_train.data.formats import text_files
from asr_train.data.formats.text_files import Record, line_error
from asr_train.storage.paths import DataPath, local_copy
from asr_train.text.scripts import ends_sentence, join

SLIGHT_OVERLAP = 0.5  # seconds
_TURN = re.compile(r"^(?:>>+|[-–—](?!\d))\s*")
_NAME = r"[^\W\d][\w.'-]{0,20}(?:,? [\w.'-]{1,20}){0,3}"
_LABEL = re.compile(
    rf"(?:\[(?P<bracketed>[^\[\]]{{1,40}})\]|(?P<name>{_NAME})(?: \([^()]{{1,30}}\))?)(?::\s+|:$|：)(?![“„«「『\"])"
)


class Cue(NamedTuple):
    start: float
    end: float | None  # None: the end of the recording
    text: str
    speaker: str | None = None
    language: str | None = None
    channel: int | None = None
    recording: str | None = None  # its stem, in a file that names it


class Spoken(NamedTuple):
    """A cue's lines without the names in them, and those names."""

    lines: list[str]
    speakers: set[str]


def without_overlaps(cues: Iterable[Cue]) -> list[Cue]:
    """The cues in order of time. A slight overlap is shared out. Cues that overlap more become one."""
    found: list[Cue] = []
    for cue in sorted(cues, key=lambda cue: (cue.recording or "", cue.channel or 0, cue.start)):
        if found:
            found += _separated(found.pop(), cue)
        else:
            found.append(cue)
    return found


def _separated(first: Cue, second: Cue) -> list[Cue]:
    is_same_audio = first.recording == second.recording and first.channel == second.channel
    if not is_same_audio or first.end is None or second.end is None or second.start >= first.end:
        return [first, second]
    shorter = min(first.end - first.start, second.end - second.start)
    if first.end - second.start <= min(SLIGHT_OVERLAP, shorter / 2):
        middle = round((first.end + second.start) / 2, 3)
        return [first._replace(end=middle), second._replace(start=middle)]
    joined = first._replace(end=max(first.end, second.end))
    if first.speaker != second.speaker:
        joined = joined._replace(speaker=None)
    if first.speaker != second.speaker or first.text != second.text:  # otherwise it is only shown twice
        joined = joined._replace(text=join([first.text, second.text]))
    return [joined]


def without_speakers(cues: list[list[str]]) -> list[Spoken]:
    """Takes the names, and the dashes that mark a turn, off the lines of each cue of a transcript.

    Only the whole transcript tells a name before a colon from spoken words before one.
    """
    labels = [[_label(line, before) for before, line in pairwise(["", *lines])] for lines in cues]
    counts = Counter(label["name"] for of_cue in labels for label in of_cue if label)
    is_labelled = [any(of_cue) for of_cue in labels if of_cue]
    names_its_speakers = bool(is_labelled) and (is_labelled[0] or sum(is_labelled) >= len(is_labelled) / 4)
    names_each = len(is_labelled) > 2 and all(is_labelled)

    def is_a_speaker(label: re.Match[str]) -> bool:
        name = label["name"]
        rest = label.string[label.end() :]
        if label["bracketed"] or (name.isupper() and rest != rest.upper()):
            return True
        return names_each or (names_its_speakers and counts[name] > 1)

    found = []
    for lines, of_cue in zip(cues, labels, strict=True):
        spoken = Spoken([], set())
        for line, label in zip(lines, of_cue, strict=True):
            text = _TURN.sub("", line)
            if label and is_a_speaker(label):
                spoken.speakers.add(label["bracketed"] or label["name"])
                text = text[label.end() :]
            if text:
                spoken.lines.append(text)
        found.append(spoken)
    return found


def _label(line: str, before: str) -> re.Match[str] | None:
    """What could be a name: it starts a turn, and neither its first nor its last word is in lower case."""
    label = _LABEL.match(_TURN.sub("", line))
    if not label or label["bracketed"]:
        return label
    starts_a_turn = not before or _TURN.match(line) or ends_sentence(before) or _LABEL.match(before)
    words = label["name"].split()
    if starts_a_turn and not (words[0][0].islower() or words[-1][0].islower()):
        return label
    return None


MAX_BYTES = 1 << 26
JSON_LISTS = ("segments", "transcription", "chunks")

_TIME_MARK = re.compile(r"^[\[(]\d+:[\d:.,]+[\])]\s*")

_TIMING = re.compile(r"-->|^\s*\d+:[\d:]+[.,]\d+\s*\S{1,3}\s*\d+:[\d:.,]+\s*$")  # also with a damaged arrow
_NO_CUE = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_WORD_TIME = re.compile(r"<[\d:.]{9,12}>")
_MARKUP = re.compile(r"<rt>[^<]*</rt>|</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f]")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")

_STM_FIELDS = ("recording", "channel", "speaker", "start", "end", "text")
_STM_CHANNELS = {"a": 0, "b": 1, "0": 0, "1": 0, "2": 1}
_STM_LABELS = re.compile(r"^<(?:[^<>\s,]*,[^<>\s]*|[oO]?|NA)>\s*")  # not <unk>, which is a word
_STM_UNTRANSCRIBED = "ignore_time_segment_in_scoring"

_TIER_LEVEL = re.compile(r"(?:(?P<speaker>.*?)[\s_-]+)?(?P<unit>words?|phones?|phonemes?|syllables?)", re.IGNORECASE)
_SILENCES = ("sil", "sp", "<eps>", "<sil>")
_PAUSE_SECONDS = 0.3  # with the next, where an aligner's words are cut into utterances
_LONGEST_SECONDS = 10.0


def require_small(path: DataPath) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MB, which is too much for a transcript. Split it.")


def plain_text(path: DataPath) -> list[Cue]:
    """One cue for the whole recording. Its lines are kept, since `align` likes to cut at their ends."""
    with text_files.open_text(path) as file:
        text = text_files.read_text(path, file.read, MAX_BYTES + 1, 1)
    lines = [_TIME_MARK.sub("", line.strip()) for line in text.splitlines()]
    lines = list(filter(None, lines))
    if len(lines) > 1:  # one line is no dialogue
        turns = without_speakers([[line] for line in lines])
        lines = [line for turn in turns for line in turn.lines]
    return [Cue(0, None, "\n".join(lines))]


class _Subtitle(NamedTuple):
    start: float
    end: float
    lines: list[str]  # with their markup


def srt(path: DataPath) -> list[Cue]:
    return _subtitle_cues(path, is_vtt=False)


def vtt(path: DataPath) -> list[Cue]:
    return _subtitle_cues(path, is_vtt=True)


def _subtitle_cues(path: DataPath, is_vtt: bool) -> list[Cue]:
    """The cues of SRT or WebVTT, without what is there only for the screen."""
    lines = [line.rstrip("\n") for _, line in text_files.all_lines(path)]
    subtitles = list(_subtitles(path, lines, is_vtt))
    if not subtitles and any(line.strip() not in ("", "WEBVTT") for line in lines):
        raise UserError(f"{path} holds no subtitles: no line has two times, such as 00:00:01,000 --> 00:00:02,500.")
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
    return _without_lingering(cues)


def _subtitles(path: DataPath, lines: list[str], is_vtt: bool) -> Iterator[_Subtitle]:
    timings = [place for place, line in enumerate(lines) if _TIMING.search(line)]
    for place, next_place in pairwise([*timings, len(lines)]):
        start, end = _subtitle_times(path, place + 1, lines[place])
        block = lines[place + 1 : next_place]
        if next_place < len(lines) and block:
            ends_with_a_name = is_vtt and len(block) > 1 and not block[-2].strip()
            if ends_with_a_name or block[-1].strip().isdecimal():
                block.pop()  # the name or number of the next cue
        if is_vtt:
            block = _before_comments(block)
        yield _Subtitle(start, end, block)


def _subtitle_times(path: DataPath, number: int, timing: str) -> tuple[float, float]:
    """A cue's start and end. pysubs2 is given one timing line at a time, since it takes a broken one for text."""
    if len(SubripFormat.TIMESTAMP.findall(timing)) == 2:
        kind = "srt"
    elif len(WebVTTFormat.TIMESTAMP.findall(timing)) == 2:
        kind = "vtt"  # whose times need no hours
    else:
        raise line_error(path, number, f"expected two times, as in 00:00:01,000 --> 00:00:02,500: {timing[:60]!r}")
    (event,) = pysubs2.SSAFile.from_string(timing, kind)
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
        text = line.replace("\\N", " ").replace("<br>", " ")
        text = _MARKUP.sub("", _WORD_TIME.sub("", text))
        words = html.unescape(text).split()
        if words:
            plain.append(" ".join(words))
    return plain


def _unscrolled(texts: list[list[str]]) -> list[list[str]]:
    """Undoes the scrolling of automatic captions, in which each cue starts with the last line of the one before."""
    repeats = [bool(lines) and lines[:1] == before[-1:] for before, lines in pairwise([[], *texts])]
    scrolled = [repeat for repeat, lines in zip(repeats, texts, strict=True) if len(lines) > 1]
    if sum(scrolled) <= max(len(scrolled) / 2, 1):
        return texts
    return [lines[1:] if repeat else lines for repeat, lines in zip(repeats, texts, strict=True)]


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


def stm(path: DataPath) -> list[Cue]:
    """The cues of NIST's STM: a recording, channel, speaker, start, end, optional <labels> and text on each line."""
    cues = []
    for number, line in text_files.lines(path):
        if line.startswith(";;"):
            continue
        record = Record(dict(zip(_STM_FIELDS, line.split(maxsplit=5), strict=False)), path, number)
        start = record.number("start")
        end = record.number("end")
        text = _STM_LABELS.sub("", record.text("text") or "")
        if start is None or end is None or end < start:
            raise record.error("expected a recording, a channel, a speaker, a start, a later end and the text")
        channel = record.required("channel").lower()
        if channel not in _STM_CHANNELS:
            raise record.error(f"the channel is '{channel}', but must be A, B, 1 or 2")
        if text.lower() != _STM_UNTRANSCRIBED:
            speaker = record.required("speaker")
            recording = record.required("recording")
            cues.append(Cue(start, end, " ".join(text.split()), speaker, None, _STM_CHANNELS[channel], recording))
    return cues


def textgrid(path: DataPath) -> list[Cue]:
    """The cues of Praat's TextGrid, with a tier for each speaker, or with an aligner's tiers of words and phones."""
    try:
        with local_copy(path) as readable:
            grid = praat.openTextgrid(str(readable), False, "silence", "rename")
    except (PraatioException, ValueError, IndexError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a whole TextGrid in Praat's text format: {str(error)[:100]}") from error
    tiers = _transcript_tiers(grid)
    if not tiers:
        raise UserError(f"{path} has no interval tier with sentences or words.")
    for one, other in combinations(tiers, 2):
        if _is_mostly_within(tiers[one], tiers[other]) and _is_mostly_within(tiers[other], tiers[one]):
            raise UserError(
                f"{path}: the tiers '{one}' and '{other}' cover the same speech, so they cannot be two speakers. "
                "Remove the one that is not the transcript."
            )
    cues = [cue for tier in tiers.values() for cue in tier]
    if len(tiers) == 1:
        return [cue._replace(speaker=None) for cue in cues]
    return cues


def _transcript_tiers(grid: praat.Textgrid) -> dict[str, list[Cue]]:
    """The cues of each tier of sentences or, if there is none, of each tier of words."""
    sentences = {}
    words = {}
    for tier in grid.tiers:
        if not isinstance(tier, praat.IntervalTier):
            continue
        level = _TIER_LEVEL.fullmatch(tier.name[:200].strip())
        speaker = level["speaker"] if level else tier.name
        spoken = [entry for entry in tier.entries if entry.label not in _SILENCES]
        cues = [Cue(start, end, " ".join(text.split()), speaker) for start, end, text in spoken]
        if not cues:
            continue
        if not level:
            sentences[tier.name] = cues
        elif level["unit"].lower().startswith("word"):
            words[tier.name] = _joined_words(cues)
    return sentences or words


def _joined_words(words: list[Cue]) -> list[Cue]:
    found = words[:1]
    for word in words[1:]:
        last = found[-1]
        if word.start - (last.end or 0) < _PAUSE_SECONDS and word.start - last.start < _LONGEST_SECONDS:
            found[-1] = last._replace(end=word.end, text=join([last.text, word.text]))
        else:
            found.append(word)
    return found


def _is_mostly_within(cues: list[Cue], others: list[Cue]) -> bool:
    edges = np.array([(cue.start, cue.end) for cue in others]).ravel()
    middles = [(cue.start + (cue.end or 0)) / 2 for cue in cues]
    is_within = edges.searchsorted(middles) % 2  # after a start and before its end
    return bool(is_within.mean() > 0.8)


def whisper_json(path: DataPath) -> list[Cue]:
    """The cues in the JSON of OpenAI's Whisper and its likes, of whisper.cpp, and of the transformers pipeline."""
    document = Record(text_files.json_document(path), path, "at the top")
    key = next((name for name in JSON_LISTS if name in document.values), None)
    if not key:
        raise document.error(f"there is no list named {', '.join(JSON_LISTS[:-1])} or {JSON_LISTS[-1]}")
    language = document.label("language") or document.nested(document.values.get("result") or {}).label("language")
    cues = []
    for number, entry in enumerate(document.records(key), 1):
        entry.line = f"segment {number}"
        start, end = _json_times(entry)
        text = entry.text("text")
        if start is None or (end is not None and end < start) or text is None:
            raise entry.error("expected a start, a later end and a text")
        if text:
            cues.append(Cue(start, end, text, entry.label("speaker"), language))
    return cues


def _json_times(entry: Record) -> tuple[float | None, float | None]:
    if entry.values.get("offsets"):
        offsets = entry.nested(entry.values["offsets"])
        return _in_seconds(offsets.number("from")), _in_seconds(offsets.number("to"))
    pair = entry.values.get("timestamp")
    if isinstance(pair, list):
        entry = entry.nested(dict(zip(("start", "end"), pair, strict=False)))
    return entry.number("start"), entry.number("end")


def _in_seconds(milliseconds: float | None) -> float | None:
    if milliseconds is None:
        return None
    return milliseconds / 1000
