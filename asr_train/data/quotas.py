"""How much to hold out of each corpus: a given share, or enough for a verdict.

Each function takes corpora in which only the rows that could be validated on are chosen.
"""

import numpy as np

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.index.table import Index
from asr_train.data.splitter import Quota
from asr_train.scoring.verdict import ENOUGH_UNITS, ENOUGH_UTTERANCES

_SPARE = 0.2  # the most that a corpus gives for a verdict
_FULL = 0.15  # a corpus that has given this much need give no more
_SEVERAL_SPEAKERS = 3
_SECONDS_FOR_SPEAKERS = 3 * 3600  # no more is held out for the sake of whole speakers
_USEFUL_SHARE = 0.02  # large corpora give this much, up to the next
_USEFUL_WORDS = 10_000
_SAMPLES_A_WORD = SAMPLE_RATE // 2

# In a fifth of a corpus with fewer utterances and fewer words, not even a large change would show.
FEWEST_UTTERANCES = 75
FEWEST_WORDS = 1500

_NOTHING = Quota(share=0.0, low=0.0, high=_SPARE, least=0.0, most=_SPARE)  # only what goes with another's groups


def quota_for_share(corpus: Corpus, share: float, hours: float | None) -> Quota:
    quota = Quota.about(share, _limit(corpus, hours))
    if corpus:
        return quota
    return quota._replace(share=0.0, low=0.0, least=0.0)


def can_spare(corpus: Corpus) -> bool:
    """Whether the corpus is large enough for a part of it to give a verdict."""
    return len(corpus) >= FEWEST_UTTERANCES or _count_words(corpus) >= FEWEST_WORDS


def quotas_for_a_verdict(corpora: list[Corpus], hours: float | None) -> list[Quota]:
    all_words = max(sum(map(_count_words, corpora)), 1)
    useful = min(_USEFUL_SHARE, _USEFUL_WORDS / all_words)
    return [_quota_for_a_verdict(corpus, useful, hours) for corpus in corpora]


def _quota_for_a_verdict(corpus: Corpus, useful: float, hours: float | None) -> Quota:
    if not corpus:
        return _NOTHING
    words = min(ENOUGH_UNITS / max(_count_words(corpus), 1), _FULL)
    clips = min(ENOUGH_UTTERANCES / len(corpus), _FULL)
    low = max(words, clips, useful)
    affordable = max(2 * low, _SECONDS_FOR_SPEAKERS / corpus.seconds)
    most = min(_SPARE, affordable, _limit(corpus, hours))
    low = min(low, most)
    high = min(1.5 * low, most)
    return Quota((low + high) / 2, low, high, low / 2, most, words, clips, _SEVERAL_SPEAKERS)


def _limit(corpus: Corpus, hours: float | None) -> float:
    """The share that would be validated on in full. More would only be lost to training."""
    if not hours or not corpus:
        return 1.0
    return min(3600 * hours / corpus.seconds, 1.0)


def words_by_row(index: Index) -> np.ndarray:
    """The words in each row. Without a transcript, its length gives an estimate."""
    return np.where(index.columns["untranscribed"], index.samples // _SAMPLES_A_WORD, index.columns["words"])


def _count_words(corpus: Corpus) -> int:
    return int(words_by_row(corpus.index).sum(where=corpus.chosen, dtype=np.int64))
