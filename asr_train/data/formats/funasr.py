"""FunASR's JSON lines, with or without SenseVoice's tags."""

from collections.abc import Iterator

from asr_train.core.utterance import Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source


def recognises(source: Source) -> bool:
    return "source" in source.json_keys


def read(source: Source) -> Iterator[Utterance]:
    for record in source.json_records():
        written = record.required("source")
        language = record.label("text_language")
        # source_len is left unread: its unit differs between FunASR's own files.
        utterance = Utterance(
            record.label("key") or source.name_for(written),
            source.audio(record, written),
            record.text("target"),
            language=language and language.strip("<|>"),
            prompt=record.label("prompt"),
            **record.annotations(),
        )
        yield completed(source, record, utterance)
