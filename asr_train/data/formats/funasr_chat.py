"""FunASR's chat format for speech LLMs."""

import re
from collections.abc import Iterator

from asr_train.core.utterance import Utterance
from asr_train.data.formats.source import Source

_SPEECH = re.compile(r"<\|startofspeech\|>!(.+?)<\|endofspeech\|>")


def recognises(source: Source) -> bool:
    return "messages" in source.json_keys


def read(source: Source) -> Iterator[Utterance]:
    for record in source.json_records():
        turns = [turn for turn in record.records("messages") if turn.required("role").lower() != "system"]
        if [turn.required("role").lower() for turn in turns] not in (["user"], ["user", "assistant"]):
            raise record.error("expected one user turn and one assistant turn. Put each exchange on its own line")
        question = turns[0].required("content")
        clips = _SPEECH.findall(question)
        if len(clips) != 1:
            raise record.error("the user's turn must hold one <|startofspeech|>!PATH<|endofspeech|>")
        yield Utterance(
            record.label("key") or source.name_for(clips[0]),
            source.audio(record, clips[0]),
            turns[1].text("content") if turns[1:] else None,
            prompt=_SPEECH.sub("", question).strip() or None,
        )
