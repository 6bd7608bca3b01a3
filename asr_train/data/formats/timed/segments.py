"""Transcripts with a segment in each line or entry, as recognisers and Audacity write them; and plain text."""

import re
from collections.abc import Iterable, Iterator
from statistics import median

from asr_train.core.errors import UserError, counted, some
from asr_train.core.utterance import AudioRef
from asr_train.data.formats import delimited, text_files
from asr_train.data.formats.roles import Layout, has_role
from asr_train.data.formats.rows import RowReader, flattened
from asr_train.data.formats.source import DataSource, segment_length
from asr_train.data.formats.text_files import Record
from asr_train.data.formats.timed import subtitles
from asr_train.data.formats.timed.cues import Cue, joined_words, visible, without_speakers
from asr_train.data.formats.timed.subtitles import Subtitle
from asr_train.text.scripts import mixed_units

JSON_LISTS = ("segments", "transcription", "chunks")

_TIME = r"\d[\d:.,]{0,15}"
_NUMBER = r"\d{1,9}(?:[.,]\d{1,12})?(?:[eE][-+]?\d{1,2})?"
_SEGMENTS = (
    # As Whisper and its ports print them; then Audacity's labels, also as a spreadsheet saves them.
    re.compile(rf"\[(?P<start>{_TIME})s?\s*--?>?\s*(?P<end>{_TIME})s?\](?P<text>.*)"),
    re.compile(rf'"?(?P<start>{_NUMBER})"?([\t;])"?(?P<end>{_NUMBER})"?(?:\2(?P<text>.*))?'),
    re.compile(r'"?(?P<start>\d{1,9}\.\d{3,12})"?([ ,])"?(?P<end>\d{1,9}\.\d{3,12})"?(?:\2(?P<text>.*))?'),
)
_FREQUENCIES = re.compile(r'"?\\"?[\t;,]')  # the line that follows a spectral label of Audacity's
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_TIME_MARK = re.compile(
    r"^(?:(?:[\[(]\d+:[\d:.,]+[\])]\s*)+|\d+:\d\d$|\d+:\d\d:\d\d(?:\s+|$)|\[(?:by|ar|ti|al|length|offset):.*\]$)"
)
_LONGEST_USUAL_SECONDS = 100
_TABLE = Layout({"audio": ()})
_JSON = Layout({"audio": (), "start": ("offsets.from",), "end": ("offsets.to",)}, time_unit="ms")
_JSON_KEYS = ("start", "end", "offsets.from", "offsets.to", "text", "speaker", "language")

_STM_FIELDS = ("recording", "channel", "speaker", "start", "end", "text")
_STM_CHANNELS = {"a": 0, "b": 1, "0": 0, "1": 0, "2": 1}
_STM_LABELS = re.compile(r"^<(?:[^<>\s,]*,[^<>\s]*|[oO]?|NA)>\s*")  # not <unk>, which is a word
_STM_UNTRANSCRIBED = "ignore_time_segment_in_scoring"


def plain_text(source: DataSource) -> list[Cue]:
    """A cue for each line if most have two times, and else one for the whole recording."""
    numbered = [(number, visible(line)) for number, line in text_files.lines(source.path)]
    numbered = [(number, line) for number, line in numbered if not _FREQUENCIES.match(line)]
    timed = [line for _, line in numbered if _segment(line)]
    if len(timed) > len(numbered) / 3 or any(line.startswith("[") for line in timed):
        return subtitles.cues_of(_timed_lines(source, numbered))
    if any(subtitles.TIMING.match(line[:200]) for _, line in numbered[: delimited.MAX_TITLE_LINES]):
        return subtitles.vtt(source)
    lines = [_TIME_MARK.sub("", line) for _, line in numbered]
    lines = list(filter(None, lines)) or [line for _, line in numbered]  # a time alone is what was said
    if len(lines) > 1:  # one line is no dialogue
        turns = without_speakers([[line] for line in lines])
        lines = [line for turn in turns for line in turn.lines]
    return [Cue(0, None, "\n".join(lines))]  # `align` likes to cut at the ends of lines


def _segment(line: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(line) for pattern in _SEGMENTS)), None)


def _timed_lines(source: DataSource, numbered: list[tuple[int, str]]) -> Iterator[Subtitle]:
    others = []
    for number, line in numbered:
        found = _segment(line)
        if found is None and re.match(r'["[]?\d', line):
            raise text_files.line_error(source.path, number, f"expected two times and a text: {line[:60]!r}")
        record = Record(found.groupdict() if found else {}, source.path, number)
        start = record.time("start") or 0.0
        end = record.time("end") or 0.0
        text = re.sub(r"^\(speaker (\S+)\)", r"<v \1>", record.text("text") or "")  # whisper.cpp's
        if not line.startswith("[") and _QUOTED.fullmatch(text):
            text = text[1:-1].replace('""', '"')
        if segment_length(record, start, end):
            yield Subtitle(start, end, [text])
        else:
            others.append(str(number))
    if others:
        source.note(f"{source.path}: passed over {counted(len(others), 'line')} without a span of time: {some(others)}")


def timed_header(source: DataSource) -> list[str] | None:
    """The columns of a table that has times and text, but names no audio."""
    for _, _, names in source.possible_headers:
        if has_role("start", names) and has_role("text", names) and not has_role("audio", names):
            return names
    return None


def table(source: DataSource) -> list[Cue]:
    """The rows of a table beside its recording. Whisper and whisper.cpp write milliseconds without saying so."""
    names = timed_header(source)
    if names is None:
        raise UserError(f"{source.path} has no header with the columns start, end and text.")
    cues = _cues_of_rows(source, delimited.table(source.path, names), _TABLE)
    lengths = [(cue.end or 0) - cue.start for cue in cues]
    are_whole = all(float(length).is_integer() for length in lengths) and {"start", "end"} <= set(names)
    if cues and are_whole and median(lengths) > _LONGEST_USUAL_SECONDS:
        return [cue._replace(start=cue.start / 1000, end=cue.end and cue.end / 1000) for cue in cues]
    return cues


def whisper_json(source: DataSource) -> list[Cue]:
    """The cues in the JSON of OpenAI's Whisper and its likes, of whisper.cpp, and of the transformers pipeline."""
    document = Record(text_files.json_document(source.path), source.path, "at the top")
    key = next((name for name in JSON_LISTS if name in document.values), None)
    if not key:
        raise document.error(f"there is no list named {', '.join(JSON_LISTS[:-1])} or {JSON_LISTS[-1]}")
    language = document.label("language") or document.nested(document.values.get("result") or {}).label("language")
    rows = []
    for number, entry in enumerate(document.records(key), 1):
        values = flattened(entry).values | {"language": language}
        pair = values.get("timestamp")
        if isinstance(pair, list):
            values |= zip(("start", "end"), pair, strict=False)
        wanted = {name: values[name] for name in _JSON_KEYS if name in values}
        rows.append(Record(wanted, source.path, f"segment {number}"))
    cues = _cues_of_rows(source, rows, _JSON)
    if len(cues) > 3 and all(len(mixed_units(cue.text)) == 1 for cue in cues):
        return joined_words(cues)
    return cues


def _cues_of_rows(source: DataSource, rows: Iterable[Record], layout: Layout) -> list[Cue]:
    reader = RowReader(source, layout)
    cues = []
    for row in rows:
        _, audio, text, speaker, language, *_ = reader.utterance(row, AudioRef(""), "cue")
        if row.time(reader.columns(row).by_role["start"]) is None or text is None:
            raise row.error("expected a start, a later end and a text")
        end = None if audio.duration is None else round(audio.start + audio.duration, 6)
        if text:
            cues.append(Cue(audio.start, end, visible(text), speaker, language, audio.channel))
    return cues


def stm(source: DataSource) -> list[Cue]:
    """The cues of NIST's STM: a recording, channel, speaker, start, end, optional <labels> and text on each line."""
    path = source.path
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
