"""An audio file, or a folder of them, without transcripts."""

from collections.abc import Iterator

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.manifests.source import Source


def recognises(source: Source) -> bool:
    return source.path.is_dir() or source.path.suffix.lower() in AUDIO_SUFFIXES


def read(source: Source) -> Iterator[Utterance]:
    in_folder = (path for path in source.walk() if path.suffix.lower() in AUDIO_SUFFIXES)
    for path in in_folder if source.path.is_dir() else [source.path]:
        yield Utterance(source.name_for(str(path.relative_to(source.folder))), AudioRef(str(path)))
