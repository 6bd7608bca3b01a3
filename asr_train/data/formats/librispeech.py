"""LibriSpeech's tree of speaker/chapter/*.flac with *.trans.txt, from any of its levels."""

from collections.abc import Iterator

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.source import Source
from asr_train.data.formats.text_files import keyed_lines

_SUFFIX = ".trans.txt"


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return any(path.name.endswith(_SUFFIX) for path in source.walk())
    return source.path.name.endswith(_SUFFIX)


def read(source: Source) -> Iterator[Utterance]:
    files = list(source.walk()) if source.path.is_dir() else [source.path]
    untranscribed = {path for path in files if path.suffix == ".flac"}
    for transcript in (path for path in files if path.name.endswith(_SUFFIX)):
        for key, (_, text) in keyed_lines(source.watch(transcript)).items():
            flac = transcript.parent / f"{key}.flac"
            wav = transcript.parent / f"{key}.wav"
            untranscribed.discard(flac)
            yield Utterance(
                key, AudioRef(str(wav if not flac.exists() and wav.exists() else flac)), text, _speaker(key)
            )
    for path in sorted(untranscribed):
        yield Utterance(path.stem, AudioRef(str(path)), speaker=_speaker(path.stem))


def _speaker(key: str) -> str:
    return key.partition("-")[0]
