"""An audio file, or a folder of them, without transcripts."""

from collections.abc import Iterator

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import recordings, unread
from asr_train.data.formats.source import Source


def recognises(source: Source) -> bool:
    return source.path.is_dir() or source.path.suffix.lower() in source.options.audio_suffixes


def read(source: Source) -> Iterator[Utterance]:
    others = []
    has_audio = False
    for path in source.walk() if source.path.is_dir() else [source.path]:
        if path == source.path or path.suffix.lower() in source.options.audio_suffixes:
            has_audio = True
            yield Utterance(source.name_for(str(path.relative_to(source.folder))), AudioRef(str(path)))
        else:
            others.append(path)
    if others and not has_audio:
        names = some([path.name for path in others], 10)
        refusals = (unread.refusal(path) for path in others[:100] if path.is_file())
        raise next(
            filter(None, refusals), UserError(f"{source.path} holds no utterances that can be read, but only {names}.")
        )
    # Whoever transcribes a folder expects its transcripts to be passed over.
    expected = () if source.options.transcripts_beside else recordings.PARSERS
    source.passed_over((path for path in others if path.suffix.lower()[1:] not in expected), "not audio")
