"""The checks that must decode all audio, which is too slow for the start of every run."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from tqdm import tqdm

from asr_train.audio.reading import AudioError, read
from asr_train.core.utterance import SAMPLE_RATE, Problem, Reason, Utterance
from asr_train.data.index.table import Index
from asr_train.data.index.wordless import is_wordless, may_hold_speech
from asr_train.data.loading.workers import map_chunks
from asr_train.storage import containers
from asr_train.storage.prefetch import in_one_pass
from asr_train.storage.retries import RetryPolicy

FAINT_PEAK = 1e-3  # -60 dB of full scale
CLIPPED_LEVEL = 0.999
CLIPPED_SHARE = 0.001
HISTOGRAM_EDGES = (0, 0.5, 1, 2, 4, 6, 8, 10, 15, 20, 30, 60)


def listen(index: Index) -> Iterator[tuple[int, Problem]]:
    """Decodes every clip, and yields the rows that fail, are silent or are clipped."""
    readable = ((row, utterance) for row, utterance in enumerate(index) if index.samples[row])
    for found in map_chunks(_listen, tqdm(readable, "Decoding", len(index), disable=None, delay=1), 64):
        yield from found


@containers.in_order()
def _listen(clips: list[tuple[int, Utterance]]) -> list[tuple[int, Problem]]:
    problems = []
    for row, utterance in in_one_pass(clips, lambda each: each[1].audio):
        try:
            samples, rate = RetryPolicy().through_disk_faults(partial(read, utterance.audio))
        except AudioError as error:
            problems.append((row, error.as_problem(utterance.id)))
            continue
        problem = _problem_of_level(utterance, np.abs(samples), rate)
        if problem:
            problems.append((row, problem))
    return problems


def _problem_of_level(utterance: Utterance, levels: np.ndarray, rate: int) -> Problem | None:
    key = utterance.id
    is_doubtful = levels.max() < FAINT_PEAK and not is_wordless(utterance.text)
    if is_doubtful and not may_hold_speech(utterance.audio, len(levels) * SAMPLE_RATE // rate):
        return Problem(key, Reason.SILENT_AUDIO, f"its peak is {levels.max():.1g}", unusable=False)
    share = (levels >= CLIPPED_LEVEL).mean()
    if share > CLIPPED_SHARE:
        return Problem(key, Reason.CLIPPED_AUDIO, f"{share:.1%} is at full scale", unusable=False)
    return None


def histogram(samples: np.ndarray) -> dict[str, int]:
    """The number of clips by duration, from the first bin that has a clip to the last."""
    edges = HISTOGRAM_EDGES
    counts = np.histogram(samples / SAMPLE_RATE, [*edges, np.inf])[0]
    labels = [f"{low:g} to {high:g} s" for low, high in pairwise(edges)] + [f"over {edges[-1]} s"]
    filled = np.flatnonzero(counts)
    if len(filled):
        return {labels[place]: int(counts[place]) for place in range(filled[0], filled[-1] + 1)}
    return {}
