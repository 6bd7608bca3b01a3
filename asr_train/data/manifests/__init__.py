"""Reads a data set in any known format. Each format is a module with `recognises` and `read`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.manifests import (
    audio_folder,
    bare_audio,
    commonvoice,
    funasr,
    funasr_chat,
    kaldi,
    lhotse,
    librispeech,
    native,
    nemo,
    recordings,
    speechbrain,
    tar_shard,
    text_files,
    wenet,
)
from asr_train.data.manifests.source import ReadOptions, Source, Trail, no_such_data

# In the order in which they are tried: a format comes before any whose test it would also pass.
READERS: dict[str, ModuleType | recordings.Reader] = {
    "tar": tar_shard,
    "kaldi": kaldi,
    "nemo": nemo,
    "funasr_chat": funasr_chat,
    "lhotse": lhotse,
    "audio_folder": audio_folder,
    "asr_train": native,
    "wenet": wenet,
    "speechbrain": speechbrain,
    "funasr": funasr,
    "commonvoice": commonvoice,
    "librispeech": librispeech,
    "recordings": recordings.Reader(tuple(recordings.PARSERS)),
    "audio": bare_audio,
    **{kind: recordings.Reader((kind,)) for kind in recordings.PARSERS},  # for when several kinds lie side by side
}
FILE_LIST = "file_list"
FORMATS = (*READERS, FILE_LIST)
_LISTED_SUFFIXES = (".tar", ".jsonl", ".json", ".gz", ".list", ".csv", ".tsv")


class UnknownFormat(UserError):
    pass


def read_utterances(path: str, options: ReadOptions, trail: Trail | None = None) -> Iterator[Utterance]:
    if not Path(path).exists():
        raise no_such_data(path)
    if options.audio_root and not Path(options.audio_root).is_dir():
        raise UserError(f"The audio root {options.audio_root} is not a folder.")
    source = Source(Path(path).absolute(), options, trail or Trail())
    name = options.format or _recognise(source)
    if name not in FORMATS:
        raise UserError(f"Unknown data format '{name}'. {suggest(name, FORMATS)}")
    for utterance in _read_listed(source) if name == FILE_LIST else READERS[name].read(source):
        if options.channel is not None and utterance.audio.channel is None:
            utterance = utterance._replace(audio=utterance.audio._replace(channel=options.channel))
        yield utterance


def _recognise(source: Source) -> str:
    if source.path.is_file() and bare_audio.recognises(source):
        return "audio"  # the other tests would read it as text
    if source.path.is_file() and source.path.suffix.lower() != ".txt" and READERS["recordings"].recognises(source):
        return "recordings"  # it may be a TextGrid in UTF-16, or JSON over many lines
    for name, reader in READERS.items():
        if reader.recognises(source):
            return name
    first_line = source.head.partition("\n")[0].strip()
    if not first_line:
        raise UnknownFormat(f"{source.path} is empty.")
    if first_line.lower().endswith(_LISTED_SUFFIXES) and not source.json_keys:
        return FILE_LIST
    found = f"keys are {', '.join(sorted(source.json_keys))}" if source.json_keys else f"line is {first_line[:80]!r}"
    raise UnknownFormat(
        f"{source.path} is in no known format: its first {found}. The simplest is one JSON object on each line, "
        'such as {"id": "a", "audio": "a.wav", "text": "hello"}. For Kaldi, name the folder that holds wav.scp.'
    )


def _read_listed(source: Source) -> Iterator[Utterance]:
    """A text file that names a manifest or a tar shard on each line, as FunASR and WeNet use."""
    beside_the_list = Source(source.path, ReadOptions(), source.trail)
    for number, line in text_files.lines(source.path):
        record = text_files.Record({}, source.path, number)
        path = Path((source if line.endswith(".tar") else beside_the_list).locate(record, line))
        if not path.exists():
            raise record.error(f"there is no file at {path}")
        listed = Source(path, replace(source.options, format=None), source.trail)
        if (name := _recognise(listed)) == FILE_LIST:
            raise record.error(f"{path} is itself a list of files, and lists cannot be nested")
        yield from READERS[name].read(listed)
