"""Which column of a row has which role, such as the text or the task: by its usual names, or as the user says."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from asr_train.core.errors import UserError, counted, some, suggest
from asr_train.core.utterance import ANNOTATIONS, AudioRef, Utterance
from asr_train.data.formats.source import DataSource, segment_length
from asr_train.data.formats.text_files import Record, column_name

# For these two roles the first group that has any of the columns decides, and must have only one.
_GROUPS = {
    "audio": (
        "audio",
        "audio_filepath audio_path audio_file audio_filename wav wav_path wav_file wav_filename",
        "file_name filename file_path filepath path file",
        "speech recording clip",
    ),
    "text": (
        "text sentence transcript transcription",
        "normalized_text normalised_text raw_text raw_transcription txt wrd words tgt_text text_tn caption utterance",
    ),
}
# The fields that change what a row means. They are read in every format.
_TASK_FIELDS = {
    "task": ("task", "taskname"),
    "source_language": ("source_lang", "src_lang", "source_language"),
    "target_language": ("target_lang", "tgt_lang", "target_language"),
    "channel": ("channel", "channel_selector"),
}
NAMES = {
    "id": ("id", "utt_id", "utterance_id", "utt", "segment_id", "sid", "key", "audio_id"),
    "speaker": ("speaker", "speaker_id", "speaker_name", "spk", "spk_id", "client_id"),
    "language": ("language", "lang", "locale"),
    "start": ("start", "start_time", "begin_time", "offset"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
    "prompt": ("prompt",),
    **_TASK_FIELDS,
    **{name: (name,) for name in ANNOTATIONS},
}
ROLES = (*_GROUPS, *NAMES)
USUAL = {role: frozenset(" ".join(groups).split()) for role, groups in _GROUPS.items()}
_OTHER_NAMES = frozenset(name for role, names in NAMES.items() for name in names if name != role)
_TASK_FIELD_NAMES = frozenset(name for names in _TASK_FIELDS.values() for name in names)
_TIME = re.compile(r"(start|begin|offset|end|stop)_?(time)?_?(ms|s|secs?|seconds|samples?|frames?)?")
_TRANSCRIBING = ("asr", "transcription")
_TRANSLATING = ("ast", "st", "s2tt", "s2t_translation", "translation")
_SIDES = {"a": 0, "b": 1, "left": 0, "right": 1}


@dataclass(frozen=True)
class Columns:
    """Which column has each role."""

    by_role: Mapping[str, str]

    @staticmethod
    def of(source: DataSource, names: Collection[str], found: Mapping[str, str] | None = None) -> "Columns":
        """Gives the roles to these columns. `found` has those that the file's own types show."""
        named = named_by_user(source)
        _require_named(source, names)
        chosen = dict(found or {}) | named
        free = [name for name in names if name not in chosen.values()]
        for role in ROLES:
            if role in chosen:
                continue
            if role in _GROUPS:
                chosen[role] = _column_by_usual_name(source, role, free)
            else:
                chosen[role] = first_among(NAMES[role], free)
        if not chosen["audio"] and not source.options.text_only:
            raise UserError(
                f"{source.path} has no column that is known to hold audio, among {some(list(names), 30)}. "
                f"Name it with {how_to_name('audio')}."
            )
        if not chosen["text"] and "text" not in named:
            how = how_to_name("text")
            source.note(f"None of the columns {some(list(names), 30)} is known to hold text. Name one with {how}.")
        if named.keys().isdisjoint(("start", "end")):
            _note_unused_times(source, [name for name in names if name not in chosen.values()])
        return Columns({role: name for role, name in chosen.items() if name})

    def by_roles(self, record: Record) -> Record:
        """The row with roles for its keys."""
        return record.nested({role: record.values.get(name) for role, name in self.by_role.items()})


def how_to_name(role: str) -> str:
    return f"data.columns={{{role}:NAME}} in training, or --columns {role}=NAME"


def utterance_of(source: DataSource, row: Record, held: AudioRef | None = None) -> Utterance:
    """The utterance of a row that is keyed by role. `held` is its audio, if the table holds that itself."""
    start = row.number("start")
    end = row.number("end")
    duration = row.number("duration")
    length = segment_length(row, start, end)
    if length is None and start is not None:
        length = duration
    if held is None:
        written = row.required("audio")
        audio = source.audio(row, written, start, length)
        key = row.label("id") or source.name_for(written, start)
    else:
        audio = held._replace(start=start or 0.0, duration=length)
        key = row.required("id")
    utterance = Utterance(
        key,
        audio,
        row.text("text"),
        row.label("speaker"),
        row.label("language"),
        row.label("prompt"),
        stated_duration=duration if length is None else length,
        **row.annotations(),
    )
    return with_task_fields(source, row, utterance)


def use_usual_names(record: Record, roles: Collection[str]) -> None:
    """Gives each of these roles the value of a key that usually has it, unless the row has the role's own name."""
    if _OTHER_NAMES.isdisjoint(record.values):
        return
    for role in roles:
        name = first_among(NAMES[role], record.values)
        if name:
            record.values[role] = record.values.pop(name)


def completed(source: DataSource, record: Record, utterance: Utterance, own_times: Collection[str] = ()) -> Utterance:
    """Adds the columns that the user names, and the task's fields, to what a format's own reader made of a row.

    `own_times` are the columns of times that the reader has taken care of.
    """
    times = _times_among(tuple(record.values))
    if times:
        _note_unused_times(source, [name for name in times if name not in own_times])
    if not source.options.columns:
        return with_task_fields(source, record, utterance)
    named = named_by_user(source)
    values = flattened(record)
    if "columns" not in source.dependencies.used_options:  # a later row may lack a column
        _require_named(source, values)
    replaced = {name for role in named for name in _TASK_FIELDS.get(role, ())}
    kept = {name: value for name, value in record.values.items() if name not in replaced}
    row = record.nested(kept | {role: values.get(name) for role, name in named.items()})
    fields: dict[str, Any] = {role: row.label(role) for role in ("speaker", "language", "prompt") if role in named}
    fields |= {role: value for role, value in row.annotations().items() if role in named}
    if "text" in named:
        fields["text"] = row.text("text")
    if named.get("id"):
        fields["id"] = row.required("id")
    return with_task_fields(source, row, utterance._replace(**fields))


def with_task_fields(source: DataSource, record: Record, utterance: Utterance) -> Utterance:
    """Adds a row's task, languages and channel. The language of a translation is that of its speech."""
    if _TASK_FIELD_NAMES.isdisjoint(record.values):
        return utterance
    language = record.label(*NAMES["source_language"]) or utterance.language
    target_language = record.label(*NAMES["target_language"])
    task = _task(record.label(*NAMES["task"]), language, target_language)
    if not language and not (task or "").startswith("translate"):
        language = target_language
    audio = utterance.audio
    if audio.channel is None:
        audio = audio._replace(channel=_channel(source, record))
    return utterance._replace(audio=audio, language=language, task=task)


def records_to_use(source: DataSource) -> Iterator[Record]:
    """The rows of JSON, without those that NeMo's `_skipme` marks."""
    skipped = []
    for record in source.json_records():
        if record.values.get("_skipme"):
            skipped.append(record.label("audio_filepath") or str(record.line))
        else:
            yield record
    if skipped:
        source.note(f"{source.path}: left out {counted(len(skipped), 'row')} marked _skipme: {some(skipped)}")


def flattened(record: Record) -> dict[str, Any]:
    """A row's values, with a key within another written as outer.inner."""
    values: dict[str, Any] = {}
    for key, value in record.values.items():
        if isinstance(value, dict):
            values |= {f"{column_name(key)}.{inner}": each for inner, each in flattened(record.nested(value)).items()}
        else:
            values[column_name(key)] = value
    return values


def named_by_user(source: DataSource) -> dict[str, str]:
    """The columns that the user names, by role. An empty name says that no column has the role."""
    named = source.options.columns or {}
    for role in named:
        if role not in ROLES:
            raise UserError(f"No column has the role '{role}'. {suggest(role, ROLES)}")
    return {role: column_name(name) for role, name in named.items()}


def has_role(role: str, names: Collection[str]) -> bool:
    return any(name.rpartition(".")[2] in USUAL[role] for name in names)


def first_among(usual: Collection[str], names: Collection[str]) -> str:
    """The first of the usual names that is present, at the top or within a usual key. It is empty if none is."""
    candidates = list(usual)
    for outer in ("audio", "meta", "metadata"):
        candidates += [f"{outer}.{name}" for name in usual]
    return next((name for name in candidates if name in names), "")


def _column_by_usual_name(source: DataSource, role: str, names: Collection[str]) -> str:
    """The one column with a usual name for the audio or the text, if any. Outer keys go before inner ones."""
    if role == "audio" and "audio.path" in names:
        return "audio.path"
    outer = [[name for name in names if name in group.split()] for group in _GROUPS[role]]
    inner = [[name for name in names if name.rpartition(".")[2] in group.split()] for group in _GROUPS[role]]
    for found in outer + inner:
        if found:
            return only_column(source, role, found)
    return ""


def only_column(source: DataSource, role: str, candidates: list[str]) -> str:
    """The one column that may have a role, or "" if none may. Several are refused."""
    if len(candidates) > 1:
        places = " or in ".join(candidates)
        raise UserError(f"In {source.path}, the {role} could be in {places}. Choose with {how_to_name(role)}.")
    if candidates:
        return candidates[0]
    return ""


def _require_named(source: DataSource, names: Collection[str]) -> None:
    source.dependencies.used_options.add("columns")
    for role, name in named_by_user(source).items():
        if name and name not in names:
            raise UserError(f"{source.path} has no column '{name}' for the {role}. {suggest(name, names)}")


def _note_unused_times(source: DataSource, unused: Collection[str]) -> None:
    times = _times_among(tuple(unused))
    if times:
        source.note(
            f"{source.path}: {some(times)} may mark a part of the audio, but is not read. If it counts seconds, name "
            f"it with {how_to_name('start')}, or likewise as the end. Otherwise convert or remove it."
        )


@lru_cache(maxsize=64)
def _times_among(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _TIME.fullmatch(name)]


def _task(stated: str | None, language: str | None, target_language: str | None) -> str | None:
    """A row's task in our words. A translation into any language but English names that language."""
    task = stated
    if stated and stated.lower() in _TRANSCRIBING:
        task = "transcribe"
    if stated and stated.lower() in _TRANSLATING:
        task = "translate"
    if not target_language:
        return task
    if language and _primary(language) != _primary(target_language) and task in (None, "transcribe"):
        task = "translate"
    if task == "translate" and _primary(target_language) not in ("en", "eng", "english"):
        return f"translate into {target_language}"
    return task


def _primary(language: str) -> str:
    return re.split("[-_]", language.lower())[0]


def _channel(source: DataSource, record: Record) -> int | None:
    key = next((key for key in NAMES["channel"] if record.values.get(key) not in (None, "")), None)
    if key is None:
        return None
    value = str(record.values[key]).strip().lower()
    number = re.fullmatch(r"\[?([0-9]{1,3})(?:\.0)?\]?", value)
    if number:
        return int(number[1])
    if value not in _SIDES and value != "average":  # it may be the name of a broadcaster
        source.note(f"{source.path}: where '{key}' is not a number, A, B, left or right, it chooses no audio channel.")
    return _SIDES.get(value)
