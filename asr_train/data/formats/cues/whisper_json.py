"""The JSON of OpenAI's Whisper and its likes, of whisper.cpp, and of the transformers pipeline."""

from pathlib import Path

from asr_train.data.formats.cues.cue import Cue
from asr_train.data.formats.text_files import Record, json_document

LISTS = ("segments", "transcription", "chunks")


def whisper_json(path: Path) -> list[Cue]:
    document = Record(json_document(path), path, "at the top")
    key = next((each for each in LISTS if each in document.values), None)
    if not key:
        raise document.error(f"there is no list named {', '.join(LISTS[:-1])} or {LISTS[-1]}")
    language = document.label("language") or document.nested(document.values.get("result") or {}).label("language")
    cues = []
    for number, entry in enumerate(document.records(key), 1):
        entry.line = f"segment {number}"
        start, end = _times(entry)
        if start is None or (end is not None and end < start) or (text := entry.text("text")) is None:
            raise entry.error("expected a start, a later end and a text")
        if text:
            cues.append(Cue(start, end, text, entry.label("speaker"), language))
    return cues


def _times(entry: Record) -> tuple[float | None, float | None]:
    offsets = entry.values.get("offsets")
    if offsets:
        start, end = (entry.nested(offsets).number(key) for key in ("from", "to"))
        return start and start / 1000, end and end / 1000
    pair = entry.values.get("timestamp")
    if isinstance(pair, list):
        entry = entry.nested(dict(zip(("start", "end"), pair, strict=False)))
    return entry.number("start"), entry.number("end")
