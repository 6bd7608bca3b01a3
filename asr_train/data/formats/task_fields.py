"""The fields that change what a row means, in any format: the task, the two languages, the channel and _skipme."""

import re
from collections.abc import Iterator

from asr_train.core.errors import counted, some
from asr_train.core.utterance import Utterance
from asr_train.data.formats.source import Source
from asr_train.data.formats.text_files import Record

NAMES = {  # each field, with the names that it goes by
    "task": ("task", "taskname"),
    "source_language": ("source_lang", "src_lang", "source_language"),
    "target_language": ("target_lang", "tgt_lang", "target_language"),
    "channel": ("channel", "channel_selector"),
}
_ALL_NAMES = frozenset(name for names in NAMES.values() for name in names)
_TASKS = {"asr": "transcribe", "transcription": "transcribe"} | dict.fromkeys(
    ("ast", "st", "s2tt", "s2t_translation", "translation"), "translate"
)
_SIDES = {"a": 0, "b": 1, "left": 0, "right": 1}


def with_meaning(source: Source, record: Record, utterance: Utterance) -> Utterance:
    """The language of a translation is that of its speech. One into any language but English names it in its task."""
    if source.options.version < 2 or _ALL_NAMES.isdisjoint(record.values):
        return utterance
    spoken, written = (record.label(*NAMES[each]) for each in ("source_language", "target_language"))
    spoken = spoken or utterance.language
    task = record.label(*NAMES["task"])
    task = task and _TASKS.get(task.lower(), task)
    if spoken and written and _primary(spoken) != _primary(written) and task in (None, "transcribe"):
        task = "translate"
    if task == "translate" and written and _primary(written) not in ("en", "eng", "english"):
        task = f"translate into {written}"
    audio = utterance.audio
    if audio.channel is None:
        audio = audio._replace(channel=_channel(source, record))
    return utterance._replace(audio=audio, language=spoken or (None if _translates(task) else written), task=task)


def records_to_use(source: Source) -> Iterator[Record]:
    skipped = []
    for record in source.json_records():
        if source.options.version > 1 and record.values.get("_skipme"):
            skipped.append(record.label("audio_filepath") or str(record.line))
        else:
            yield record
    if skipped:
        source.note(f"{source.path}: left out {counted(len(skipped), 'row')} marked _skipme: {some(skipped)}")


def _translates(task: str | None) -> bool:
    return bool(task and task.startswith("translate"))


def _primary(language: str) -> str:
    return re.split("[-_]", language.lower())[0]


def _channel(source: Source, record: Record) -> int | None:
    key = next((key for key in NAMES["channel"] if record.values.get(key) not in (None, "")), None)
    value = str(record.values[key]).strip().lower() if key else "average"
    number = re.fullmatch(r"\[?([0-9]{1,3})(?:\.0)?\]?", value)
    if number:
        return int(number[1])
    if value not in (*_SIDES, "average"):  # it may be the name of a broadcaster
        source.note(f"{source.path}: where '{key}' is not a number, A, B, left or right, it chooses no audio channel.")
    return _SIDES.get(value)
