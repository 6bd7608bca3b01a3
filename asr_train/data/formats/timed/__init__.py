"""Reads a recording's transcript. Each kind of file has a parser, which gives cues."""

from collections.abc import Callable

from asr_train.core.errors import UserError
from asr_train.data.formats.source import DataSource
from asr_train.data.formats.timed import segments, subtitles, tiers
from asr_train.data.formats.timed.cues import Cue, without_overlaps

MAX_BYTES = 1 << 26
PARSERS: dict[str, Callable[[DataSource], list[Cue]]] = {  # by suffix, which is also the format's name
    "srt": subtitles.srt,
    "vtt": subtitles.vtt,
    "stm": segments.stm,
    "textgrid": tiers.textgrid,
    "eaf": tiers.elan,
    "json": segments.whisper_json,
    "tsv": segments.table,
    "csv": segments.table,
    "lab": segments.plain_text,
    "lrc": segments.plain_text,
    "txt": segments.plain_text,
}


def read_cues(source: DataSource, kind: str) -> list[Cue]:
    if source.path.stat().st_size > MAX_BYTES:
        raise UserError(f"{source.path} is larger than {MAX_BYTES >> 20} MB, too much for a transcript. Split it.")
    return without_overlaps(PARSERS[kind](source))
