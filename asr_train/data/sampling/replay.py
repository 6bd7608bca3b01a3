"""How much of an epoch is data.keep."""

from collections.abc import Sequence

import numpy as np

from asr_train.data.corpus import Corpus, without_kept
from asr_train.data.sampling.plan import mixing_shares

REPLAYED = 0.25  # seconds of data.keep for each one of data.train, which makes a fifth of an epoch
_MOST_REPEATS = 3  # of a kept clip in an epoch; with more the model would learn it by heart


def epoch_mix(corpora: Sequence[Corpus], temperature: float) -> tuple[np.ndarray, float]:
    """Each corpus's share of an epoch, and an epoch's seconds. The kept corpora, which come last, add equally to it."""
    own = without_kept(corpora)
    kept = corpora[len(own) :]
    seconds = [corpus.seconds for corpus in own]
    shares = mixing_shares(seconds, [corpus.weight for corpus in own], temperature)
    replayed = [min(REPLAYED * sum(seconds) / len(kept), _MOST_REPEATS * corpus.seconds) for corpus in kept]
    total = sum(seconds) + sum(replayed)
    return np.append(shares * (sum(seconds) / total), np.array(replayed) / total), total
