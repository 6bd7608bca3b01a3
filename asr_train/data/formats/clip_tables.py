"""Tables with a row for each clip and columns of fixed names: audio folders, Common Voice and SpeechBrain."""

import re
from collections.abc import Iterator
from functools import partial

from asr_train.audio.reading import AudioError, measure
from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.audio_paths import ROOT_SETTING
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import DataSource, Format, segment_length
from asr_train.data.formats.splits import USUAL_NAMES, chosen_split
from asr_train.data.formats.text_files import Record, table
from asr_train.storage.paths import DataPath
from asr_train.storage.retries import RetryPolicy

_METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_METADATA_TEXT = ("text", "transcription", "transcript", "sentence")
_COMMON_VOICE_COLUMNS = ("path", "sentence")
_COMMON_VOICE_CLIP = re.compile(r"common_voice_([A-Za-z-]+)_\d+")
_SPEECHBRAIN_COLUMNS = ("id", "wav")
_SPEECHBRAIN_TEXT = ("wrd", "words", "transcript", "text")
_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/*")


def _is_audio_folder(source: DataSource) -> bool:
    """Whether this is a folder of audio with metadata that has `file_name`, or that metadata."""
    if _metadata_files(source.path) or _split_folders(source):
        return True
    return "file_name" in source.json_keys or source.has_columns("file_name")


def _read_audio_folder(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        source = source.at(_chosen_metadata(source))
    splits = set()
    for record in source.records("file_name"):
        columns = [name for name in _METADATA_TEXT if name in record.values]
        if len(columns) != 1 and "text" not in (source.options.columns or ()):
            present = ", ".join(filter(None, record.values))
            raise record.error(
                f"exactly one of {', '.join(_METADATA_TEXT)} must hold the text, but there are: {present}"
            )
        written = record.required("file_name")
        splits |= set(written.lower().split("/")[:-1]).intersection(USUAL_NAMES)
        utterance = Utterance(
            record.label("id") or source.name_for(written),
            source.audio(record, written),
            record.text(*columns),
            record.label("speaker", "speaker_id"),
            record.label("language"),
            **record.annotations(),
        )
        yield completed(source, record, utterance)
    if len(splits) > 1:
        source.note(
            f"{source.path} has clips of {some(sorted(splits))}, which are all read. Give each its own metadata."
        )


def _chosen_metadata(source: DataSource) -> DataPath:
    folder = source.path
    if not _metadata_files(folder):
        splits = _split_folders(source)
        if splits:
            folder = chosen_split(source, splits)
    found = _metadata_files(folder)
    if len(found) != 1:
        raise UserError(f"{folder} has {len(found)} metadata files. Name the one to read.")
    return found[0]


def _metadata_files(folder: DataPath) -> list[DataPath]:
    if not folder.is_dir():
        return []
    return [path for path in folder.iterdir() if path.name.lower() in _METADATA_NAMES]


def _split_folders(source: DataSource) -> dict[str, DataPath]:
    """The folders such as train and data/test that have metadata of their own, by name."""
    if not source.options.transcripts_beside or not source.path.is_dir():
        return {}
    splits = {}
    for parent in (source.path, source.path / "data"):
        if not parent.is_dir():
            continue
        for folder in source.watch(parent).iterdir():
            if folder.name.lower() in USUAL_NAMES and _metadata_files(folder):
                splits[folder.name] = folder
    return splits


def _is_common_voice(source: DataSource) -> bool:
    """Whether this is a TSV of Common Voice, or its folder with the audio in clips/."""
    if source.path.is_dir():
        return (source.path / "clips").is_dir() and any(source.path.glob("*.tsv"))
    return source.has_columns(*_COMMON_VOICE_COLUMNS)


def _read_common_voice(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        tables = {path.stem: source.at(path) for path in sorted(source.path.glob("*.tsv"))}
        splits = {name: each for name, each in tables.items() if each.has_columns(*_COMMON_VOICE_COLUMNS)}
        source = chosen_split(source, splits or tables)
    has_clips_folder = source.options.audio_root or (source.folder / "clips").is_dir()
    for record in table(source.path, _COMMON_VOICE_COLUMNS, quotes_with_tabs=False):
        written = record.required("path")
        sentence = record.text("sentence")
        if sentence is None:
            raise record.error("the row ends before its sentence")
        key = source.name_for(written)
        if has_clips_folder and "/" not in written:
            written = f"clips/{written}"
        audio = source.audio(record, written)
        utterance = Utterance(key, audio, sentence, record.label("client_id"), record.label("locale"))
        yield completed(source, record, utterance)


def locale_in_name(utterance: Utterance) -> str | None:
    """The language in a Common Voice clip's name, for tables that have no column for it.

    It is kept out of the rows, whose labels checkpoints hold a hash of.
    """
    found = _COMMON_VOICE_CLIP.search(utterance.id)
    if found:
        return found[1]
    return None


def _is_speechbrain(source: DataSource) -> bool:
    """Whether this is SpeechBrain's CSV, or its JSON object keyed by ID."""
    return source.json_keys.issuperset(_SPEECHBRAIN_COLUMNS) or source.has_columns(*_SPEECHBRAIN_COLUMNS)


def _read_speechbrain(source: DataSource) -> Iterator[Utterance]:
    for record in source.records(*_SPEECHBRAIN_COLUMNS):
        if isinstance(record.values.get("wav"), dict):
            clip = record.nested(record.values["wav"])
            audio = _speechbrain_audio(source, clip, clip.required("file"))
        else:
            audio = _speechbrain_audio(source, record, record.required("wav"))
        utterance = Utterance(
            record.required("id"),
            audio,
            record.text(*_SPEECHBRAIN_TEXT),
            record.label("spk_id"),
            stated_duration=record.number("duration"),
        )
        yield completed(source, record, utterance, own_times=("start", "stop"))


def _speechbrain_audio(source: DataSource, record: Record, written: str) -> AudioRef:
    audio = source.audio(record, _PLACEHOLDER.sub("", written))
    if source.options.text_only:
        return audio
    placeholder = _PLACEHOLDER.match(written)
    if placeholder and not source.options.audio_root and source.audio_paths.is_surely_missing(audio):
        raise record.error(f"say which folder {placeholder[1]} stands for, with {ROOT_SETTING}")
    start = record.whole("start")
    stop = record.whole("stop")
    if not start and not stop:
        return audio
    length = segment_length(record, start, stop)
    audio = source.audio_paths.reachable(audio)
    try:
        rate = RetryPolicy().through_disk_faults(partial(measure, audio)).rate  # start and stop count samples
    except AudioError:
        return audio  # the index reports it
    return audio._replace(start=(start or 0) / rate, duration=length / rate if length else None)


AUDIO_FOLDER = Format(_is_audio_folder, _read_audio_folder, _METADATA_TEXT)
COMMON_VOICE = Format(_is_common_voice, _read_common_voice, ("sentence",))
SPEECHBRAIN = Format(_is_speechbrain, _read_speechbrain, _SPEECHBRAIN_TEXT)
