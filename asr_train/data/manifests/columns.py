"""Any table or JSON whose columns have usual names, or the names that the user gives."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import ANNOTATIONS, AudioRef, Utterance
from asr_train.data.manifests import meaning, text_files
from asr_train.data.manifests.source import Source, segment_length
from asr_train.data.manifests.text_files import Record, column_name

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
_NAMES = {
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
ROLES = (*_GROUPS, *_NAMES)
_USUAL = {role: frozenset(" ".join(groups).split()) for role, groups in _GROUPS.items()}
_HOW_TO_NAME = "data.columns={%s:NAME} in training, or --columns %s=NAME"


@dataclass(frozen=True)
class Columns:
    """Which column has each role."""

    by_role: Mapping[str, str]

    @staticmethod
    def of(source: Source, names: Collection[str], found: Mapping[str, str] | None = None) -> "Columns":
        """`found` has the roles that the file's own types show."""
        named = _named(source)
        source.trail.used_options.add("columns")
        for role, name in named.items():
            if name and name not in names:
                raise UserError(f"{source.path} has no column '{name}' for the {role}. {suggest(name, names)}")
        chosen = {**(found or {}), **named}
        free = [name for name in names if name not in chosen.values()]
        for role in (role for role in ROLES if role not in chosen):
            chosen[role] = _only(source, role, free) if role in _GROUPS else _first(_NAMES[role], free)
        if not chosen["audio"] and not source.options.text_only:
            raise UserError(
                f"{source.path} has no column that is known to hold audio, among {some(list(names), 30)}. "
                f"Name it with {_HOW_TO_NAME % ('audio', 'audio')}."
            )
        if not chosen["text"] and "text" not in named:
            how = _HOW_TO_NAME % ("text", "text")
            source.note(f"None of the columns {some(list(names), 30)} is known to hold text. Name one with {how}.")
        return Columns({role: name for role, name in chosen.items() if name})

    def by_roles(self, record: Record) -> Record:
        return record.nested({role: record.values.get(name) for role, name in self.by_role.items()})


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return False
    return bool(source.options.columns) or _has("audio", first_names(source))


def has_audio_and_text(source: Source) -> bool:
    names = first_names(source)
    return _has("audio", names) and _has("text", names)


def first_names(source: Source) -> list[str]:
    """The columns of a table, or the keys of the first row. A key within another is written as outer.inner."""
    if source.first_record:
        return list(next(_rows(source.first_record)).values)
    named = _named(source)
    headers = [list(filter(None, names)) for _, _, names in text_files.possible_headers(source.path)]
    headers = [names for names in headers if len(names) > 1 and _could_be_a_header(names, named)]
    return max(headers, key=lambda names: len({*names} & {*named.values()}), default=[])


def _could_be_a_header(names: list[str], named: Mapping[str, str]) -> bool:
    """One usual name is not enough, since a line of prose may have it between commas."""
    if any(name.endswith(tuple(AUDIO_SUFFIXES)) for name in names):
        return False
    has_text_or_id = _has("text", names) or bool(_first(_NAMES["id"], names))
    return not {*names}.isdisjoint(named.values()) or (_has("audio", names) and has_text_or_id)


def read(source: Source) -> Iterator[Utterance]:
    records: Iterator[Record]
    if source.first_record:
        records = (row for record in source.json_records() for row in _rows(record))
    elif names := [] if source.path.is_dir() else first_names(source):
        records = text_files.table(source.path, names, quotes_with_tabs=False)
    else:
        how = _HOW_TO_NAME % ("audio", "audio")
        raise UserError(f"{source.path} has no header with a column of audio. Add one, or name it with {how}.")
    known: dict[tuple[str, ...], Columns] = {}  # the rows of JSON may differ in their keys
    for record in records:
        if (keys := tuple(filter(None, record.values))) not in known:
            # A column that the user names must be in the first row. A later row may lack it.
            known[keys] = Columns.of(
                source, dict.fromkeys([*keys, *filter(None, _named(source).values() if known else ())])
            )
        yield utterance_of(source, known[keys].by_roles(record))


def utterance_of(source: Source, row: Record, held: AudioRef | None = None) -> Utterance:
    """`row` is keyed by role. `held` is its audio, if the table holds that itself."""
    start, end, duration = row.number("start"), row.number("end"), row.number("duration")
    length = segment_length(row, start, end) if end is not None else None if start is None else duration
    if held is None:
        written = row.required("audio")
        audio, key = source.audio(row, written, start, length), row.label("id") or source.name_for(written, start)
    else:
        audio, key = held._replace(start=start or 0.0, duration=length), row.required("id")
    labels: dict[str, Any] = {role: row.label(role) for role in ("speaker", "language", "prompt")}
    stated = duration if length is None else length
    utterance = Utterance(key, audio, row.text("text"), **labels, stated_duration=stated, **row.annotations())
    return meaning.with_meaning(source, row, utterance)


def _rows(record: Record) -> Iterator[Record]:
    """Each of a recording's segments is a row, with the recording's fields but for its ID, text and length."""
    values = _flat(record)
    segments = record.values.get("segments")
    if not (isinstance(segments, list) and segments and isinstance(segments[0], dict)):
        yield record.nested(values)
        return
    own = {*_NAMES["id"], *_USUAL["text"], "duration", "segments"}
    shared = {key: value for key, value in values.items() if key.rpartition(".")[2] not in own}
    for segment in record.records("segments"):
        # Whisper numbers the segments of each recording from 0, which is no ID.
        inner = {key: value for key, value in _flat(segment).items() if key != "id" or isinstance(value, str)}
        yield record.nested(shared | inner)


def _flat(record: Record) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in record.values.items():
        if isinstance(value, dict):
            values |= {f"{column_name(key)}.{inner}": each for inner, each in _flat(record.nested(value)).items()}
        else:
            values[column_name(key)] = value
    return values


def _named(source: Source) -> dict[str, str]:
    """An empty name says that no column has the role."""
    named = source.options.columns or {}
    for role in (role for role in named if role not in ROLES):
        raise UserError(f"No column has the role '{role}'. {suggest(role, ROLES)}")
    return {role: column_name(name) for role, name in named.items()}


def _has(role: str, names: Collection[str]) -> bool:
    return any(name.rpartition(".")[2] in _USUAL[role] for name in names)


def _only(source: Source, role: str, names: Collection[str]) -> str:
    """Outer keys go before inner ones."""
    outer = [[name for name in names if name in group.split()] for group in _GROUPS[role]]
    inner = [[name for name in names if name.rpartition(".")[2] in group.split()] for group in _GROUPS[role]]
    within_audio = [name for name in names if role == "audio" and name == "audio.path"]
    found = next(filter(None, [within_audio, *outer, *inner]), [""])
    if len(found) > 1:
        how = _HOW_TO_NAME % (role, role)
        raise UserError(f"In {source.path}, the {role} could be in {' or in '.join(found)}. Choose with {how}.")
    return found[0]


def _first(usual: Collection[str], names: Collection[str]) -> str:
    inner = [f"{outer}.{name}" for outer in ("audio", "meta", "metadata") for name in usual]
    return next((name for name in (*usual, *inner) if name in names), "")
