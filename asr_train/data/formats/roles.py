"""Which column has which role, such as the text: by its usual names, or as the user says."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import ANNOTATIONS, AudioRef, Utterance
from asr_train.data.formats import task_fields as meaning
from asr_train.data.formats.source import Source, segment_length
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
NAMES = {
    "id": ("id", "utt_id", "utterance_id", "utt", "segment_id", "sid", "key", "audio_id"),
    "speaker": ("speaker", "speaker_id", "speaker_name", "spk", "spk_id", "client_id"),
    "language": ("language", "lang", "locale"),
    "start": ("start", "start_time", "begin_time", "offset"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
    "prompt": ("prompt",),
    **meaning.NAMES,
    **{name: (name,) for name in ANNOTATIONS},
}
ROLES = (*_GROUPS, *NAMES)
USUAL = {role: frozenset(" ".join(groups).split()) for role, groups in _GROUPS.items()}
_OTHER_NAMES = frozenset(name for role, names in NAMES.items() for name in names if name != role)
_TIME = re.compile(r"(start|begin|offset|end|stop)_?(time)?_?(ms|s|secs?|seconds|samples?|frames?)?")
HOW_TO_NAME = "data.columns={%s:NAME} in training, or --columns %s=NAME"


@dataclass(frozen=True)
class Columns:
    """Which column has each role."""

    by_role: Mapping[str, str]

    @staticmethod
    def of(source: Source, names: Collection[str], found: Mapping[str, str] | None = None) -> "Columns":
        """`found` has the roles that the file's own types show."""
        named = named_by_user(source)
        _require_named(source, names)
        chosen = {**(found or {}), **named}
        free = [name for name in names if name not in chosen.values()]
        for role in (role for role in ROLES if role not in chosen):
            chosen[role] = _only(source, role, free) if role in _GROUPS else first_among(NAMES[role], free)
        if not chosen["audio"] and not source.options.text_only:
            raise UserError(
                f"{source.path} has no column that is known to hold audio, among {some(list(names), 30)}. "
                f"Name it with {HOW_TO_NAME % ('audio', 'audio')}."
            )
        if not chosen["text"] and "text" not in named:
            how = HOW_TO_NAME % ("text", "text")
            source.note(f"None of the columns {some(list(names), 30)} is known to hold text. Name one with {how}.")
        if named.keys().isdisjoint(("start", "end")):
            note_unused_times(source, [name for name in names if name not in chosen.values()])
        return Columns({role: name for role, name in chosen.items() if name})

    def by_roles(self, record: Record) -> Record:
        return record.nested({role: record.values.get(name) for role, name in self.by_role.items()})


def utterance_of(source: Source, row: Record, held: AudioRef | None = None) -> Utterance:
    """`row` is keyed by role. `held` is its audio, if the table holds that itself."""
    start = row.number("start")
    end = row.number("end")
    duration = row.number("duration")
    length = segment_length(row, start, end) if end is not None else None if start is None else duration
    if held is None:
        written = row.required("audio")
        audio = source.audio(row, written, start, length)
        key = row.label("id") or source.name_for(written, start)
    else:
        audio = held._replace(start=start or 0.0, duration=length)
        key = row.required("id")
    labels: dict[str, Any] = {role: row.label(role) for role in ("speaker", "language", "prompt")}
    stated = duration if length is None else length
    utterance = Utterance(key, audio, row.text("text"), **labels, stated_duration=stated, **row.annotations())
    return meaning.with_meaning(source, row, utterance)


def use_usual_names(record: Record, roles: Collection[str]) -> None:
    """Gives each of these roles the value of a key that usually has it, unless the row has the role's own name."""
    if not _OTHER_NAMES.isdisjoint(record.values):
        for role in roles:
            name = first_among(NAMES[role], record.values)
            if name:
                record.values[role] = record.values.pop(name)


def completed(source: Source, record: Record, utterance: Utterance, own_times: Collection[str] = ()) -> Utterance:
    """What a format's own reader made of a row, with the columns that the user names and the fields of `meaning`."""
    if source.options.version > 1 and (times := _times_among(tuple(record.values))):
        note_unused_times(source, [name for name in times if name not in own_times])
    if not source.options.columns:
        return meaning.with_meaning(source, record, utterance)
    named = named_by_user(source)
    values = flattened(record)
    if "columns" not in source.dependencies.used_options:  # a later row may lack a column
        _require_named(source, values)
    replaced = {name for role in named for name in meaning.NAMES.get(role, ())}
    kept = {name: value for name, value in record.values.items() if name not in replaced}
    row = record.nested(kept | {role: values.get(name) for role, name in named.items()})
    fields: dict[str, Any] = {role: row.label(role) for role in ("speaker", "language", "prompt") if role in named}
    fields |= {role: value for role, value in row.annotations().items() if role in named}
    if "text" in named:
        fields["text"] = row.text("text")
    if named.get("id"):
        fields["id"] = row.required("id")
    return meaning.with_meaning(source, row, utterance._replace(**fields))


def note_unused_times(source: Source, unused: Collection[str]) -> None:
    times = _times_among(tuple(unused))
    if times:
        source.note(
            f"{source.path}: {some(times)} may mark a part of the audio, but is not read. If it counts seconds, name "
            f"it with {HOW_TO_NAME % ('start', 'start')}, or likewise as the end. Otherwise convert or remove it."
        )


@lru_cache(maxsize=64)
def _times_among(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _TIME.fullmatch(name)]


def _require_named(source: Source, names: Collection[str]) -> None:
    source.dependencies.used_options.add("columns")
    for role, name in named_by_user(source).items():
        if name and name not in names:
            raise UserError(f"{source.path} has no column '{name}' for the {role}. {suggest(name, names)}")


def flattened(record: Record) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in record.values.items():
        if isinstance(value, dict):
            values |= {f"{column_name(key)}.{inner}": each for inner, each in flattened(record.nested(value)).items()}
        else:
            values[column_name(key)] = value
    return values


def named_by_user(source: Source) -> dict[str, str]:
    """An empty name says that no column has the role."""
    named = source.options.columns or {}
    for role in (role for role in named if role not in ROLES):
        raise UserError(f"No column has the role '{role}'. {suggest(role, ROLES)}")
    return {role: column_name(name) for role, name in named.items()}


def has_role(role: str, names: Collection[str]) -> bool:
    return any(name.rpartition(".")[2] in USUAL[role] for name in names)


def _only(source: Source, role: str, names: Collection[str]) -> str:
    """Outer keys go before inner ones."""
    outer = [[name for name in names if name in group.split()] for group in _GROUPS[role]]
    inner = [[name for name in names if name.rpartition(".")[2] in group.split()] for group in _GROUPS[role]]
    within_audio = [name for name in names if role == "audio" and name == "audio.path"]
    found = next(filter(None, [within_audio, *outer, *inner]), [""])
    if len(found) > 1:
        how = HOW_TO_NAME % (role, role)
        raise UserError(f"In {source.path}, the {role} could be in {' or in '.join(found)}. Choose with {how}.")
    return found[0]


def first_among(usual: Collection[str], names: Collection[str]) -> str:
    inner = [f"{outer}.{name}" for outer in ("audio", "meta", "metadata") for name in usual]
    return next((name for name in (*usual, *inner) if name in names), "")
