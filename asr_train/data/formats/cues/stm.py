"""NIST's STM: a recording, channel, speaker, start, end, optional <labels> and text on each line."""

import re
from pathlib import Path

from asr_train.data.formats.cues.cue import Cue
from asr_train.data.formats.text_files import Record, lines

_FIELDS = ("recording", "channel", "speaker", "start", "end", "text")
_CHANNELS = {"a": 0, "b": 1, "0": 0, "1": 0, "2": 1}
_LABELS = re.compile(r"^<(?:[^<>\s,]*,[^<>\s]*|[oO]?|NA)>\s*")  # not <unk>, which is a word
_UNTRANSCRIBED = "ignore_time_segment_in_scoring"


def stm(path: Path) -> list[Cue]:
    cues = []
    for number, line in lines(path):
        if line.startswith(";;"):
            continue
        record = Record(dict(zip(_FIELDS, line.split(maxsplit=5), strict=False)), path, number)
        start = record.number("start")
        end = record.number("end")
        text = _LABELS.sub("", record.text("text") or "")
        if start is None or end is None or end < start:
            raise record.error("expected a recording, a channel, a speaker, a start, a later end and the text")
        channel = record.required("channel").lower()
        if channel not in _CHANNELS:
            raise record.error(f"the channel is '{channel}', but must be A, B, 1 or 2")
        if text.lower() != _UNTRANSCRIBED:
            speaker = record.required("speaker")
            recording = record.required("recording")
            cues.append(Cue(start, end, " ".join(text.split()), speaker, None, _CHANNELS[channel], recording))
    return cues
