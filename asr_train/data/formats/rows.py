"""Turns the rows of any table or JSON into utterances. A tool's format adds only a `Layout`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from asr_train.audio.reading import AUDIO_SUFFIXES, AudioError, measure
from asr_train.core.errors import UserError, counted, some
from asr_train.core.utterance import ANNOTATIONS, AudioRef, Utterance
from asr_train.data.formats import delimited
from asr_train.data.formats.roles import (
    Columns,
    Layout,
    has_role,
    how_to_name,
    map_columns,
    named_by_user,
    require_named,
)
from asr_train.data.formats.source import DataSource, segment_length
from asr_train.data.formats.splits import SPLIT_WORD, USUAL_NAMES, chosen_split
from asr_train.data.formats.text_files import Record, column_name
from asr_train.storage.retries import RetryPolicy

_TASKS = dict.fromkeys(("asr", "transcription"), "transcribe")
_TASKS |= dict.fromkeys(("ast", "st", "s2tt", "s2t_translation", "translation"), "translate")
_SIDES = {"a": 0, "b": 1, "left": 0, "right": 1}
_QWEN_PREFIX = re.compile(r"(?:language ([^<>]{1,40}))?<asr_text>")
_MOST_MAPPINGS = 4096  # the rows of JSON may differ in their keys
_MOST_SHOWN = 5
_NO_SPLIT = "none"


def read_rows(source: DataSource, layout: Layout) -> Iterator[Utterance]:
    """The utterances of a file of JSON or of a table."""
    reader = RowReader(source, layout)
    return map(reader.utterance, reader.of_one_split(partial(rows_in, source, layout)))


def rows_in(source: DataSource, layout: Layout) -> Iterator[Record]:
    """A file's plain rows, without those that NeMo's `_skipme` marks."""
    skipped = []
    for entry in _entries(source):
        if entry.values.get("_skipme"):
            skipped.append(entry.label("audio_filepath") or str(entry.line))
        else:
            yield from map(flattened, layout.rows_of(source, entry))
    if skipped:
        source.note(f"{source.path}: left out {counted(len(skipped), 'row')} marked _skipme: {some(skipped)}")


def _entries(source: DataSource) -> Iterator[Record]:
    if source.first_record:
        return source.json_records()
    names = first_names(source)
    if not names:
        how = how_to_name("audio")
        raise UserError(f"{source.path} has no header with a column of audio. Add one, or name it with {how}.")
    return delimited.table(source.path, names)


def first_names(source: DataSource) -> list[str]:
    """The columns of a table, or the keys of the first row. A key within another is written as outer.inner."""
    if source.first_record:
        return list(flattened(source.first_record).values)
    named = set(named_by_user(source).values()) - {""}
    headers = [list(filter(None, header.names)) for header in source.possible_headers]
    headers = [names for names in headers if len(names) > 1 and _could_be_a_header(names, named)]
    return max(headers, key=lambda names: len(named.intersection(names)), default=[])


def _could_be_a_header(names: list[str], named: set[str]) -> bool:
    """Whether these are names of columns. One usual name is not enough: prose may have it between commas."""
    if any(name.endswith(tuple(AUDIO_SUFFIXES)) for name in names):
        return False
    has_more = has_role("text", names) or has_role("id", names) or has_role("start", names) or "file_name" in names
    return not named.isdisjoint(names) or (has_role("audio", names) and has_more)


def flattened(record: Record) -> Record:
    """The row with a key within another written as outer.inner."""
    if dict not in map(type, record.values.values()) and _are_plain(tuple(record.values)):
        return record
    values: dict[str, Any] = {}
    for key, value in record.values.items():
        name = column_name(key)
        if isinstance(value, dict):
            values |= {f"{name}.{inner}": each for inner, each in flattened(record.nested(value)).values.items()}
        elif name:
            values[name] = value
    return record.nested(values)


@lru_cache(maxsize=64)
def _are_plain(names: tuple[str, ...]) -> bool:
    return all(name and name == column_name(name) for name in names)


class RowReader:
    """Reads the plain rows of one file."""

    def __init__(self, source: DataSource, layout: Layout) -> None:
        self.source = source
        self.layout = layout
        self._mappings: dict[tuple[str, ...], Columns] = {}

    def columns(self, row: Record) -> Columns:
        keys = tuple(row.values)
        columns = self._mappings.get(keys)
        if columns is None:
            if not self._mappings:  # a later row may lack a column
                require_named(self.source, keys)
            columns = map_columns(self.source, row.values, self.layout)
            if not self._mappings:
                self._require_audio_and_text(columns, keys)
            if len(self._mappings) < _MOST_SHOWN:
                columns.log(self.source)
            if len(self._mappings) < _MOST_MAPPINGS:
                self._mappings[keys] = columns
        return columns

    def _require_audio_and_text(self, columns: Columns, names: tuple[str, ...]) -> None:
        source = self.source
        has_audio = columns.by_role["audio"] or self.layout.names.get("audio") == () or source.options.text_only
        if not has_audio:
            raise UserError(
                f"{source.path} has no column that is known to hold audio, among {some(names, 30)}. "
                f"Name it with {how_to_name('audio')}."
            )
        lacks_text = not columns.by_role["text"] and "text" not in named_by_user(source)
        if lacks_text and columns.others and not self.layout.is_cut:
            how = how_to_name("text")
            source.note(f"None of the columns {some(names, 30)} is known to hold text. Name one with {how}.")

    def of_one_split(self, rows: Callable[[], Iterator[Record]]) -> Iterator[Record]:
        """The rows of the split that is wanted, if they name theirs and their file does not. They are read twice."""
        path = self.source.path
        first = next(rows(), None)
        is_of_one = len(SPLIT_WORD.findall(path.stem)) == 1 or path.parent.name.lower() in USUAL_NAMES
        if first is None or is_of_one or not (self.columns(first).by_role["split"] or self.layout.has_split_folders):
            return rows()
        counts = Counter(map(self._split_of, rows()))
        if not any(name.lower() in USUAL_NAMES for name in counts):
            return rows()
        chosen = chosen_split(self.source, {name: name for name in counts})
        if _NO_SPLIT in counts and chosen != _NO_SPLIT:
            self.source.note(f"{path}: left out {counted(counts[_NO_SPLIT], 'row')} without a split.")
        return (row for row in rows() if self._split_of(row) == chosen)

    def _split_of(self, row: Record) -> str:
        by_role = self.columns(row).by_role
        if by_role["split"] or not self.layout.has_split_folders or "split" in named_by_user(self.source):
            return row.label(by_role["split"]) or _NO_SPLIT
        written = (row.label(by_role["audio"]) or "").replace("\\", "/")
        folders = written.split("/")[:-1]
        is_relative = not written.startswith(("/", "..")) and ":" not in written
        return next((name for name in folders if is_relative and name.lower() in USUAL_NAMES), _NO_SPLIT)

    def utterance(self, row: Record, held: AudioRef | None = None, name: str = "") -> Utterance:
        """`held` is the row's audio if it names no file of its own, and `name` its ID if it has none."""
        columns = self.columns(row)
        by_role = columns.by_role
        written = ""
        audio = held
        if audio is None:
            written = row.required(by_role["audio"] or "audio")
            audio = self.layout.locate(self.source, row, written)
        start, length, stated = self._times(row, columns, audio)
        if start or length is not None:
            audio = audio._replace(start=start or 0.0, duration=length)
        text = row.text(by_role["text"])
        language = row.label(by_role["language"])
        if text and "<asr_text>" in text:
            text, language = _without_qwens_prefix(text, language)
        others = None
        if columns.others:
            others = {kept: row.values[own] for own, kept in columns.others.items() if _is_a_value(row.values[own])}
        utterance = Utterance(
            row.label(by_role["id"]) or name or self.source.name_for(written, start),
            audio,
            text,
            row.label(by_role["speaker"]),
            language and language.strip("<|>"),  # SenseVoice writes it as a tag
            row.label(by_role["prompt"]),
            None,
            stated,
            others or None,
        )
        if columns.has_rare_roles:
            return self._with_rare_roles(utterance, row, by_role)
        return utterance

    def _times(self, row: Record, columns: Columns, audio: AudioRef) -> tuple[float | None, float | None, float | None]:
        """The start and length of the part that the row selects, and the length that it states, in seconds."""
        times = {}
        for role, unit in columns.units.items():
            read = row.whole if unit == "samples" else row.time
            value = read(columns.by_role[role])
            if value and unit == "ms":
                value /= 1000
            elif value and unit == "samples":
                value /= self._rate(audio)
            times[role] = value
        start = times.get("start")
        duration = times.get("duration") or None
        end = times.get("end")
        if end and start is None and "start" in times and columns.by_role["start"] in row.values:
            raise row.error(f"'{columns.by_role['start']}' is empty, but the row has an end")
        if end == (start or 0) and self.layout.time_unit == "samples":  # SpeechBrain then reads to the end
            end = None
        length = segment_length(row, start, end)
        if start is not None and duration and (length is None or self.layout.prefers_duration):
            length = duration
        if length and duration and math.isclose(length, duration):  # which has no error from a subtraction
            length = duration
        return start, length, length or duration

    def _rate(self, audio: AudioRef) -> int:
        if self.source.options.text_only:
            return 1
        try:
            return RetryPolicy().through_disk_faults(partial(measure, self.source.audio_paths.reachable(audio))).rate
        except AudioError:
            return 1  # the index reports it

    def _with_rare_roles(self, utterance: Utterance, row: Record, by_role: dict[str, str]) -> Utterance:
        """Adds the task, the channel and the annotations. The language of a translation is that of its speech."""
        language = row.label(by_role["source_language"]) or utterance.language
        target_language = row.label(by_role["target_language"])
        task = _task(row.label(by_role["task"]), language, target_language)
        if not language and not (task or "").startswith("translate"):
            language = target_language
        audio = utterance.audio
        if audio.channel is None:
            audio = audio._replace(channel=self._channel(row, by_role["channel"]))
        annotations: dict[str, Any] = {}
        for role, unset in ANNOTATIONS.items():
            read = row.flag if unset is False else row.label
            annotations[role] = read(by_role[role])
        return utterance._replace(audio=audio, language=language, task=task, **annotations)

    def _channel(self, row: Record, column: str) -> int | None:
        if row.values.get(column) in (None, ""):
            return None
        value = str(row.values[column]).strip().lower()
        number = re.fullmatch(r"\[?([0-9]{1,3})(?:\.0)?\]?", value)
        if number:
            return int(number[1])
        if value not in _SIDES and value != "average":  # it may be the name of a broadcaster
            self.source.note(
                f"{self.source.path}: where '{column}' is not a number, A, B, left or right, it chooses no audio "
                "channel."
            )
        return _SIDES.get(value)


def _is_a_value(value: Any) -> bool:
    """Whether a cell is filled. pandas writes NaN for one that is not."""
    return value not in (None, "") and value == value


def _without_qwens_prefix(text: str, language: str | None) -> tuple[str, str | None]:
    prefix = _QWEN_PREFIX.match(text)
    if prefix is None:
        return text, language
    if not language and prefix[1] and prefix[1].strip() != "None":
        language = prefix[1].strip()
    return text[prefix.end() :].strip(), language


def _task(stated: str | None, language: str | None, target_language: str | None) -> str | None:
    """A row's task in our words. A translation into any language but English names that language."""
    task = _TASKS.get((stated or "").lower(), stated)
    if not target_language:
        return task
    if language and _primary(language) != _primary(target_language) and task in (None, "transcribe"):
        task = "translate"
    if task == "translate" and _primary(target_language) not in ("en", "eng", "english"):
        return f"translate into {target_language}"
    return task


def _primary(language: str) -> str:
    return re.split("[-_]", language.lower())[0]
