"""Reads a data set in any known format. Each format is a module with `recognises` and `read`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.formats import (
    arrow_tables,
    audio_folder,
    bare_audio,
    columns,
    commonvoice,
    dataset_folder,
    fairseq,
    funasr,
    funasr_chat,
    kaldi,
    lhotse,
    librispeech,
    ljspeech,
    native,
    nemo,
    nemo_tarred,
    recordings,
    speechbrain,
    tar_shard,
    text_files,
    unread,
    wenet,
)
from asr_train.data.formats.patterns import data_files
from asr_train.data.formats.source import ReadDependencies, ReadOptions, Source
from asr_train.storage.stores import has_folders

# In the order in which they are tried: a format comes before any whose test it would also pass.
READERS: dict[str, ModuleType | recordings.Reader] = {
    "parquet": arrow_tables,
    "nemo_tarred": nemo_tarred,
    "tar": tar_shard,
    "kaldi": kaldi,
    "nemo": nemo,
    "funasr_chat": funasr_chat,
    "lhotse": lhotse,
    "ljspeech": ljspeech,
    "audio_folder": audio_folder,
    "asr_train": native,
    "wenet": wenet,
    "speechbrain": speechbrain,
    "funasr": funasr,
    "commonvoice": commonvoice,
    "fairseq": fairseq,
    "columns": columns,
    "datasets": dataset_folder,
    "librispeech": librispeech,
    "recordings": recordings.Reader(tuple(recordings.PARSERS)),
    "audio": bare_audio,
    **{kind: recordings.Reader((kind,)) for kind in recordings.PARSERS},  # for when several kinds lie side by side
}
FILE_LIST = "file_list"
FORMATS = (*READERS, FILE_LIST)
_LISTED_SUFFIXES = (".tar", ".jsonl", ".json", ".gz", ".list", ".csv", ".tsv", ".parquet", ".arrow")
# A file without a format's own column of text is not in that format, if another column has its text.
_TEXT_COLUMNS = {
    "asr_train": {"text"},
    "wenet": {"txt"},
    "funasr": {"target"},
    "nemo": {"text", "answer"},
    "speechbrain": {"wrd", "words", "transcript", "text"},
    "audio_folder": {"text", "transcription", "transcript", "sentence"},
}


class UnknownFormat(UserError):
    pass


def read_utterances(
    path: str, options: ReadOptions, dependencies: ReadDependencies | None = None
) -> Iterator[Utterance]:
    dependencies = dependencies or ReadDependencies()
    paths = [each.absolute() for each in data_files(path, dependencies.view)]
    first = Source(paths[0], options, dependencies)
    if first.root and has_folders(str(first.root)) and not first.root.is_dir():
        raise UserError(f"The audio root {options.audio_root} is not a folder.")
    if options.format not in (None, *FORMATS):
        raise UserError(f"Unknown data format '{options.format}'. {suggest(str(options.format), FORMATS)}")
    for number, utterance in enumerate(_read_all(first, paths)):
        if not number:
            _require_options_used(path, options, dependencies)
        audio = first.reachable(utterance.audio)
        if audio is not utterance.audio:
            utterance = utterance._replace(audio=audio)
        if options.channel is not None and utterance.audio.channel is None:
            utterance = utterance._replace(audio=utterance.audio._replace(channel=options.channel))
        yield utterance


def _read_all(first: Source, paths: list[Path]) -> Iterator[Utterance]:
    if not first.options.format and nemo_tarred.are_its_tars(first, paths):
        yield from nemo_tarred.read_tars(first, paths)
        return
    for source in map(first.at, paths):
        name = source.options.format or _recognise(source)
        yield from _read_listed(source) if name == FILE_LIST else READERS[name].read(source)


def _require_options_used(path: str, options: ReadOptions, dependencies: ReadDependencies) -> None:
    for name in ("subset", "split", "columns"):
        if getattr(options, name) and name not in dependencies.used_options:
            raise UserError(
                f"The setting '{name}' does not apply to {path}. Remove it, or give it only to the corpus that it is "
                f"for: {{path:PATH,{name}:...}}."
            )


def _recognise(source: Source) -> str:
    if source.path.is_file() and bare_audio.recognises(source):
        return "audio"  # the other tests would read it as text
    if source.path.is_file() and (refusal := unread.refusal(source.path)):
        raise refusal
    if source.path.is_file() and source.path.suffix.lower() != ".txt" and READERS["recordings"].recognises(source):
        return "recordings"  # it may be a TextGrid in UTF-16, or JSON over many lines
    for name, reader in READERS.items():
        if reader.recognises(source):
            if _has_other_columns(source, name):
                return "columns"
            return name
    first_line = source.head.partition("\n")[0].strip()
    if not first_line:
        raise UnknownFormat(f"{source.path} is empty.")
    if first_line.lower().endswith(_LISTED_SUFFIXES) and not source.json_keys:
        return FILE_LIST
    found = f"keys are {', '.join(sorted(source.json_keys))}" if source.json_keys else f"line is {first_line[:80]!r}"
    raise UnknownFormat(
        f"{source.path} is in no known format: its first {found}. The simplest is one JSON object on each line, "
        'such as {"id": "a", "audio": "a.wav", "text": "hello"}. For Kaldi, name the folder that holds wav.scp. '
        "For another table or JSON, name its columns with data.columns in training, or --columns audio=NAME,text=NAME."
    )


def _has_other_columns(source: Source, name: str) -> bool:
    if source.path.is_dir() or name not in (*_TEXT_COLUMNS, "commonvoice"):
        return False
    named = source.options.columns or {}
    if not named.keys().isdisjoint(("audio", "start", "end", "duration")):
        return True
    if source.options.version < 2 or name not in _TEXT_COLUMNS:
        return False
    own = source.json_keys or columns.first_names(source)
    return _TEXT_COLUMNS[name].isdisjoint(own) and ("text" in named or columns.has_audio_and_text(source))


def _read_listed(source: Source) -> Iterator[Utterance]:
    """A text file that names a manifest or a tar shard on each line, as FunASR and WeNet use."""
    beside_the_list = Source(source.path, ReadOptions(allow_remote=source.options.allow_remote), source.dependencies)
    for number, line in text_files.lines(source.path):
        record = text_files.Record({}, source.path, number)
        path = source.path_of((source if line.endswith(".tar") else beside_the_list).locate(record, line))
        if not path.exists():
            raise record.error(f"there is no file at {path}")
        listed = Source(path, replace(source.options, format=None), source.dependencies)
        name = _recognise(listed)
        if name == FILE_LIST:
            raise record.error(f"{path} is itself a list of files, and lists cannot be nested")
        yield from READERS[name].read(listed)
