"""Groups the segments of a recording that follow each other into passages, which are read as one piece of audio."""

from typing import NamedTuple

import numpy as np

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus

LONGEST_GAP = 1.5 * SAMPLE_RATE  # a longer one may hold speech that has no transcript
TOKENS_AROUND_A_SEGMENT = 3  # two timestamps and a space


class Passages(NamedTuple):
    """Each array has an entry for every row of the index. A row that follows no other is a passage of its own."""

    follows: np.ndarray  # whether it goes on from the row before
    counts: np.ndarray  # how many rows the passage that starts here has; 0 if none starts here
    samples: np.ndarray  # that passage's length
    tokens: np.ndarray  # and its tokens, with timestamps


def passages_of(corpus: Corpus, tokens: np.ndarray, most_samples: float, most_tokens: int) -> Passages:
    gaps = corpus.index.columns["gap"]
    kinds = corpus.index.columns["kind"]
    chosen = corpus.chosen
    follows = (gaps >= 0) & (gaps <= LONGEST_GAP) & chosen & np.roll(chosen, 1) & (kinds == np.roll(kinds, 1))
    counts = chosen.astype(np.uint16)
    samples = corpus.index.samples.copy()
    tokens = tokens + TOKENS_AROUND_A_SEGMENT
    first = 0
    for row in np.flatnonzero(follows).tolist():
        first = row - 1 if counts[row - 1] else first
        length = int(samples[first]) + int(gaps[row]) + int(samples[row])
        size = int(tokens[first] + tokens[row])
        if length <= most_samples and size <= most_tokens:
            counts[first] = counts[first] + 1
            counts[row] = 0
            samples[first] = length
            tokens[first] = size
    return Passages(follows, counts, samples, tokens)
