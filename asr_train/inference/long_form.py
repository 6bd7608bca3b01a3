"""BRIDGE"""

from typing import Any

from asr_train.audio.reading import AudioError
from asr_train.data.loading.evaluation import Advance as Advance
from asr_train.inference.transcript import Transcript, in_a_row
from asr_train.longform import WindowDecoder


def read_windows(clips: Any, transcriber: Any, forward: Any, advance: Advance) -> list[Any]:  # BRIDGE
    decoder = WindowDecoder(transcriber.model, transcriber.window_reader, transcriber.search, transcriber.timing_head)
    results: list[Any] = []
    for found in decoder.transcribe(clips, forward, advance):
        if isinstance(found, AudioError):
            results.append(found)
        else:
            parts = [(s.start, Transcript([(s.text, s.score)], s.words, s.confidence, s.segments)) for s in found]
            results.append(in_a_row(parts, transcriber.timing_head is not None, with_segments=True))
    return results
