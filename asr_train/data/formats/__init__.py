"""Reads a data set in any known format. A new format is a file with a `Format`, and its line in `READERS`."""

from collections.abc import Iterator
from dataclasses import replace

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.formats import (
    arrow_tables,
    dataset_folder,
    headerless,
    kaldi,
    label_studio,
    layouts,
    lhotse,
    native,
    recordings,
    tar_shards,
    text_files,
    unread,
)
from asr_train.data.formats.source import DataSource, Format, ReadDependencies, ReadOptions
from asr_train.storage.paths import DataPath, data_files, may_be_folder

# In the order in which they are tried: a format comes before any whose test it would also pass.
READERS: dict[str, Format] = {
    "parquet": arrow_tables.PARQUET,
    "nemo_tarred": tar_shards.NEMO_TARRED,
    "tar": tar_shards.TAR,
    "kaldi": kaldi.KALDI,
    "nemo": layouts.NEMO,
    "funasr_chat": layouts.CHAT,
    "ms_swift": layouts.CHAT,
    "label_studio": label_studio.LABEL_STUDIO,
    "lhotse": lhotse.LHOTSE,
    "ljspeech": headerless.LJSPEECH,
    "audio_folder": dataset_folder.AUDIO_FOLDER,
    "asr_train": native.NATIVE,
    "wenet": layouts.WENET,
    "speechbrain": layouts.SPEECHBRAIN,
    "funasr": layouts.FUNASR,
    "commonvoice": layouts.COMMON_VOICE,
    "fairseq": headerless.FAIRSEQ,
    "columns": layouts.COLUMNS,
    "datasets": dataset_folder.DATASETS,
    "librispeech": headerless.LIBRISPEECH,
    "recordings": recordings.RECORDINGS,
    "audio": recordings.BARE_AUDIO,
    **recordings.BY_KIND,  # for when several kinds of transcript lie side by side
}
FILE_LIST = "file_list"
FORMATS = (*READERS, FILE_LIST)
_LISTED_SUFFIXES = (".tar", ".jsonl", ".json", ".gz", ".list", ".csv", ".tsv", ".parquet", ".arrow")


class UnknownFormat(UserError):
    """No reader recognises the data."""


def read_utterances(
    path: str, options: ReadOptions, dependencies: ReadDependencies | None = None
) -> Iterator[Utterance]:
    """The utterances of a file, folder or pattern. What the reading depends on is noted in `dependencies`."""
    dependencies = dependencies or ReadDependencies()
    paths = [each.absolute() for each in data_files(path, dependencies.view)]
    first = DataSource(paths[0], options, dependencies)
    if first.root and not may_be_folder(first.root):
        raise UserError(f"The audio root {options.audio_root} is not a folder.")
    if options.format is not None and options.format not in FORMATS:
        raise UserError(f"Unknown data format '{options.format}'. {suggest(options.format, FORMATS)}")
    for number, utterance in enumerate(_read_all(first, paths)):
        if not number:
            _require_options_used(path, options, dependencies)
        audio = first.audio_paths.reachable(utterance.audio)
        if options.channel is not None and audio.channel is None:
            audio = audio._replace(channel=options.channel)
        if audio is not utterance.audio:
            utterance = utterance._replace(audio=audio)
        yield utterance


def _read_all(first: DataSource, paths: list[DataPath]) -> Iterator[Utterance]:
    if not first.options.format and tar_shards.are_nemo_tars(first, paths):
        yield from tar_shards.read_nemo_tars(first, paths)
        return
    for path in paths:
        source = first.at(path)
        name = source.options.format or _recognise(source)
        if name == FILE_LIST:
            yield from _read_listed(source)
        else:
            yield from READERS[name].read(source)


def _require_options_used(path: str, options: ReadOptions, dependencies: ReadDependencies) -> None:
    for name in ("subset", "split", "columns"):
        if getattr(options, name) and name not in dependencies.used_options:
            raise UserError(
                f"The setting '{name}' does not apply to {path}. Remove it, or give it only to the corpus that it is "
                f"for: {{path:PATH,{name}:...}}."
            )


def _recognise(source: DataSource) -> str:
    """The name of the data's format."""
    if source.path.is_file():
        if recordings.BARE_AUDIO.recognises(source):
            return "audio"  # the other tests would read it as text
        refusal = unread.refusal(source.path)
        if refusal:
            raise refusal
        if source.path.suffix.lower() != ".txt" and recordings.RECORDINGS.recognises(source):
            return "recordings"  # the other tests would take its JSON or its table for a manifest
    for name, reader in READERS.items():
        if reader.recognises(source):
            return name
    first_line = source.head.partition("\n")[0].strip()
    if not first_line:
        raise UnknownFormat(f"{source.path} is empty.")
    if source.json_keys:
        found = f"keys are {', '.join(sorted(source.json_keys))}"
    elif first_line.lower().endswith(_LISTED_SUFFIXES):
        return FILE_LIST
    else:
        found = f"line is {first_line[:80]!r}"
    raise UnknownFormat(
        f"{source.path} is in no known format: its first {found}. The simplest is one JSON object on each line, "
        'such as {"id": "a", "audio": "a.wav", "text": "hello"}. For Kaldi, name the folder that holds wav.scp. '
        "For another table or JSON, name its columns with data.columns in training, or --columns audio=NAME,text=NAME."
    )


def _read_listed(source: DataSource) -> Iterator[Utterance]:
    """Reads a text file that names a manifest or a tar shard on each line, as FunASR and WeNet use."""
    without_root = DataSource(source.path, replace(source.options, audio_root=None), source.dependencies)
    for number, line in text_files.lines(source.path):
        record = text_files.Record({}, source.path, number)
        origin = source if line.endswith(".tar") else without_root  # the audio root is for audio only
        path = source.path_of(origin.audio_paths.locate(record, line))
        if not path.exists():
            raise record.error(f"there is no file at {path}")
        listed = DataSource(path, replace(source.options, format=None), source.dependencies)
        name = _recognise(listed)
        if name == FILE_LIST:
            raise record.error(f"{path} is itself a list of files, and lists cannot be nested")
        yield from READERS[name].read(listed)
