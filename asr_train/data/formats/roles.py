"""Which column of a row has which role, such as the text or the start: by its usual names, or as the user says."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import ANNOTATIONS, AudioRef
from asr_train.data.formats.source import DataSource
from asr_train.data.formats.text_files import Record, column_name

# For these two roles the first group that has any of the columns decides, and must have only one.
_GROUPS = {
    "audio": (
        "audio",
        "audio_filepath audio_path audio_file audio_filename audio_file_name audio_url"
        " wav wav_path wav_file wav_filename",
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
    "language": ("language", "lang", "locale", "language_code", "lang_code"),
    "prompt": ("prompt",),
    "task": ("task", "taskname"),
    "source_language": ("source_lang", "src_lang", "source_language"),
    "target_language": ("target_lang", "tgt_lang", "target_language"),
    "channel": ("channel", "channel_selector"),
    "split": ("split",),
    **{name: (name,) for name in ANNOTATIONS},
    "rejected": ("rejected", "rejected_response"),
}
_TIME_WORDS = {
    "start": ("start", "begin", "beg", "onset", "offset", "tmin", "xmin"),
    "end": ("end", "stop", "tmax", "xmax"),
    "duration": ("duration", "dur"),
}
# From the best to the worst, for a table that gives one time in several ways.
_UNITS = {
    "s": r"s|secs?|seconds|ss\.msec|hh:mm:ss\.ms|",
    "ms": "ms|msec|millis|milliseconds",
    "samples": "samples?",
    "unknown": "frames?|us|cs|min|minutes|ticks|hh:mm:ss:\\w+",
}
_TIME = re.compile(
    r"(?:(?:audio|meta|metadata)\.)?(?:(?:segment|seg|clip|audio|utt|utterance|time|t)_?)?"
    rf"(?P<word>{'|'.join(word for words in _TIME_WORDS.values() for word in words)})"
    r"(?:_?(?:time|timestamp|offset))?(?:_in)?_?[(\[]?"
    rf"(?:{'|'.join(f'(?P<{unit}>{spellings})' for unit, spellings in _UNITS.items())})[)\]]?"
)
ROLES = (*_GROUPS, *_NAMES, *_TIME_WORDS)
_RARE_ROLES = ("task", "source_language", "target_language", "channel", *ANNOTATIONS)
TEXT_COLUMNS = _GROUPS["text"][0].split()  # the names that can mean nothing else
USUAL = {role: frozenset(" ".join(groups).split()) for role, groups in _GROUPS.items()}
USUAL |= {role: frozenset(names) for role, names in _NAMES.items()}
# A column with such a name that has no role would get one in our own manifests, or make them look like another tool's.
_RESERVED = frozenset({"id", "text", "messages", "supervisions", "tracks", "annotation_id"}).union(
    *(names for role, names in USUAL.items() if role not in ("id", "text"))
)


def _itself(source: DataSource, record: Record) -> Iterable[Record]:
    return (record,)


@dataclass(frozen=True)
class Layout:
    """What a tool's format fixes about its rows. All else is as in any table."""

    # By role. Where the row has none of them, the usual names are tried: but not for the ID, or if none are listed.
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    own: Collection[str] = ()  # the columns that only describe the format, and so are not kept
    time_unit: str = "s"  # of the times among `names`
    prefers_duration: bool = False  # to an end that disagrees with it
    is_cut: bool = False  # whether times say where a clip was cut from, unless the user names them
    has_split_folders: bool = False  # whether a folder in the audio's path names its split
    locate: Callable[[DataSource, Record, str], AudioRef] = DataSource.audio
    rows_of: Callable[[DataSource, Record], Iterable[Record]] = _itself  # for an entry that is no plain row


class Columns(NamedTuple):
    by_role: dict[str, str]  # with "" for a role that no column has
    units: dict[str, str]  # of each role that is a time
    others: dict[str, str]  # the names under which the other columns are kept
    has_rare_roles: bool  # which most rows need not be searched for

    def log(self, source: DataSource) -> None:
        """Shows the mapping, unless each column is just what its name says."""
        roles = []
        for role, name in self.by_role.items():
            unit = self.units.get(role, "s")
            if unit != "s":
                roles.append(f"{role}={name} (in {unit})")
            elif name:
                roles.append(f"{role}={name}")
        message = f"Columns: {', '.join(roles)}."
        if self.others:
            message += f" Kept without a role: {some(list(self.others.values()), 20)}."
        if any(_TIME.fullmatch(name) for name in self.others) and not self.by_role["start"]:
            message += f" The times select no part of a clip unless they are named, as with {how_to_name('start')}."
        if self.others or any(name not in ("", role) for role, name in self.by_role.items()):
            source.note(message, logging.INFO)


def map_columns(source: DataSource, names: Mapping[str, Any], layout: Layout) -> Columns:
    """Gives each role to the column that the user names, or that the layout has for it, or that has a usual name.

    `names` are the keys of a row. A list or a flag is no speaker, time or list of words, whatever its name.
    """
    named = named_by_user(source)
    chosen = {role: first_among(own, names) for role, own in layout.names.items()}
    if chosen.get("start") == "offset" and "onset" in names:  # it is then the end
        del chosen["start"]
    units = {role: layout.time_unit for role in _TIME_WORDS if chosen.get(role) and role not in named}
    chosen = {role: name for role, name in chosen.items() if name or role == "id" or not layout.names[role]} | named
    if layout.is_cut:
        chosen = {"start": "", "end": ""} | chosen
    for role in ROLES:
        if role not in chosen:
            free = [name for name in names if name not in chosen.values() and name not in layout.own]
            if role not in ("channel", *ANNOTATIONS):
                free = [name for name in free if not isinstance(names[name], list | bool)]
            chosen[role] = _by_usual_name(source, role, free, chosen)
    for role in _TIME_WORDS:
        if chosen[role] and role not in units:
            units[role] = _unit_of(chosen[role])
    _require_known_units(source, chosen, units)
    unused = [name for name in names if name not in chosen.values() and name not in layout.own]
    others = {name: _kept_name(name) for name in unused}
    return Columns({role: chosen[role] for role in ROLES}, units, others, any(map(chosen.get, _RARE_ROLES)))


def require_named(source: DataSource, names: Collection[str]) -> None:
    source.dependencies.used_options.add("columns")
    for role, name in named_by_user(source).items():
        if name and name not in names:
            raise UserError(f"{source.path} has no column '{name}' for the {role}. {suggest(name, names)}")


def named_by_user(source: DataSource) -> dict[str, str]:
    """The columns that the user names, by role. An empty name says that no column has the role."""
    named = source.options.columns or {}
    for role in named:
        if role not in ROLES:
            raise UserError(f"No column has the role '{role}'. {suggest(role, ROLES)}")
    return {role: column_name(name) for role, name in named.items()}


def how_to_name(role: str) -> str:
    return f"data.columns={{{role}:NAME}} in training, or --columns {role}=NAME"


def has_role(role: str, names: Collection[str]) -> bool:
    if role in _TIME_WORDS:
        return any(_time_word(name) in _TIME_WORDS[role] for name in names)
    return any(name.rpartition(".")[2] in USUAL[role] for name in names)


def first_among(usual: Collection[str], names: Collection[str]) -> str:
    """The first of the usual names that is present, at the top or within a usual key. It is empty if none is."""
    candidates = list(usual)
    for outer in ("audio", "meta", "metadata"):
        candidates += [f"{outer}.{name}" for name in usual]
    return next((name for name in candidates if name in names), "")


def only_column(source: DataSource, role: str, candidates: list[str]) -> str:
    """The one column that may have a role, or "" if none may. Several are refused."""
    if len(candidates) > 1:
        places = " or in ".join(candidates)
        raise UserError(f"In {source.path}, the {role} could be in {places}. Choose with {how_to_name(role)}.")
    return "".join(candidates)


def _by_usual_name(source: DataSource, role: str, free: list[str], chosen: Mapping[str, str]) -> str:
    if role in _NAMES:
        return first_among(_NAMES[role], free)
    if role in _TIME_WORDS:
        words = _TIME_WORDS[role]
        if role == "end" and _time_word(chosen["start"]) == "onset":
            words += ("offset",)
        if role == "duration" and chosen["start"] and not chosen["end"] and not has_role(role, free):
            return first_among(["length"], free)
        found = [name for name in free if _time_word(name) in words]
        units = list(_UNITS)
        return min(found, key=lambda name: (units.index(_unit_of(name)), words.index(_time_word(name))), default="")
    if role == "audio" and "audio.path" in free:
        return "audio.path"
    outer = [[name for name in free if name in group.split()] for group in _GROUPS[role]]
    inner = [[name for name in free if name.rpartition(".")[2] in group.split()] for group in _GROUPS[role]]
    return only_column(source, role, next(filter(None, outer + inner), []))


def _time_word(name: str) -> str:
    time = _TIME.fullmatch(name)
    if time:
        return time["word"]
    return ""


def _unit_of(name: str) -> str:
    time = _TIME.fullmatch(name)
    return next((unit for unit in _UNITS if time and time[unit]), "s")


def _require_known_units(source: DataSource, chosen: dict[str, str], units: dict[str, str]) -> None:
    """A duration alone selects nothing, and so may be left."""
    if units.get("duration") == "unknown" and (chosen["end"] or not chosen["start"]):
        chosen["duration"] = ""
        del units["duration"]
    unknown = [chosen[role] for role, unit in units.items() if unit == "unknown"]
    if unknown:
        raise UserError(
            f"In {source.path}, '{unknown[0]}' is not in seconds, ms or samples. Convert it, or use whole recordings "
            "with \"data.columns={start:'',end:'',duration:''}\" in training, or --columns start=,end=,duration=."
        )


def _kept_name(name: str) -> str:
    if name in _RESERVED or _TIME.fullmatch(name):
        return f"original_{name}"
    return name
