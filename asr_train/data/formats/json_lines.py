"""The JSON lines of other toolkits: NeMo, WeNet's raw data.list, and FunASR's plain and chat formats."""

import re
from collections.abc import Iterator

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import completed, records_to_use
from asr_train.data.formats.source import DataSource, Format, segment_length
from asr_train.data.formats.text_files import Record

_NEMO_TEXT = ("text", "answer")
_SPEECH = re.compile(r"<\|startofspeech\|>!(.+?)<\|endofspeech\|>")


def _is_nemo(source: DataSource) -> bool:
    return "audio_filepath" in source.json_keys


def _read_nemo(source: DataSource) -> Iterator[Utterance]:
    for record in records_to_use(source):
        recording = source.audio(record, record.required("audio_filepath"))
        yield nemo_utterance(source, record, recording)


def nemo_utterance(source: DataSource, record: Record, recording: AudioRef) -> Utterance:
    """The utterance of a NeMo row, whose recording is a file or a member of a tar file."""
    offset = record.number("offset")
    duration = record.number("duration") or None
    audio = recording
    if offset is not None:
        audio = recording._replace(start=offset, duration=duration)
    utterance = Utterance(
        source.name_for(record.required("audio_filepath"), offset),
        audio,
        record.text(*_NEMO_TEXT),
        record.label("speaker", "speaker_id"),
        record.label("lang"),
        stated_duration=duration,
        **record.annotations(),
    )
    return completed(source, record, utterance, own_times=("offset",))


def _is_wenet(source: DataSource) -> bool:
    return "wav" in source.json_keys and not source.json_keys.isdisjoint({"key", "txt"})


def _read_wenet(source: DataSource) -> Iterator[Utterance]:
    for record in source.json_records():
        written = record.required("wav")
        start = record.number("start")
        duration = segment_length(record, start, record.number("end"))
        utterance = Utterance(
            record.label("key") or source.name_for(written, start),
            source.audio(record, written, start, duration),
            record.text("txt"),
            record.label("speaker", "spk"),
            record.label("lang"),
            stated_duration=duration,
            **record.annotations(),
        )
        yield completed(source, record, utterance, own_times=("start", "end"))


def _is_funasr(source: DataSource) -> bool:
    return "source" in source.json_keys


def _read_funasr(source: DataSource) -> Iterator[Utterance]:
    for record in source.json_records():
        written = record.required("source")
        language = record.label("text_language")
        if language:
            language = language.strip("<|>")  # SenseVoice writes it as a tag
        # source_len is left unread: its unit differs between FunASR's own files.
        utterance = Utterance(
            record.label("key") or source.name_for(written),
            source.audio(record, written),
            record.text("target"),
            language=language,
            prompt=record.label("prompt"),
            **record.annotations(),
        )
        yield completed(source, record, utterance)


def _is_funasr_chat(source: DataSource) -> bool:
    return "messages" in source.json_keys


def _read_funasr_chat(source: DataSource) -> Iterator[Utterance]:
    for record in source.json_records():
        turns = [turn for turn in record.records("messages") if turn.required("role").lower() != "system"]
        roles = [turn.required("role").lower() for turn in turns]
        if roles not in (["user"], ["user", "assistant"]):
            raise record.error("expected one user turn and one assistant turn. Put each exchange on its own line")
        question = turns[0].required("content")
        clips = _SPEECH.findall(question)
        if len(clips) != 1:
            raise record.error("the user's turn must hold one <|startofspeech|>!PATH<|endofspeech|>")
        answer = None
        if "assistant" in roles:
            answer = turns[1].text("content")
        yield Utterance(
            record.label("key") or source.name_for(clips[0]),
            source.audio(record, clips[0]),
            answer,
            prompt=_SPEECH.sub("", question).strip() or None,
        )


NEMO = Format(_is_nemo, _read_nemo, _NEMO_TEXT)
WENET = Format(_is_wenet, _read_wenet, ("txt",))
FUNASR = Format(_is_funasr, _read_funasr, ("target",))
FUNASR_CHAT = Format(_is_funasr_chat, _read_funasr_chat)
