"""When each word was said, from where a decoder attends as it writes."""

from itertools import pairwise

import numpy as np
from torchaudio.functional import TokenSpan

from asr_train.audio.levels import FRAME_SECONDS, runs
from asr_train.search.hypothesis import Word
from asr_train.search.word_times import as_word, by_word
from asr_train.text.tokenizers import Tokenizer

SHORTEST_PAUSE = 8  # frames; the closure of a stop consonant is shorter


def attended_words(
    affinity: np.ndarray, tokens: list[int], scores: list[float], quiet: np.ndarray, tokenizer: Tokenizer
) -> list[Word]:
    """`affinity` is [tokens + 2, frames], with a row for what comes before the text and one for what follows it."""
    pauses = np.zeros(len(quiet), bool)
    for start, end in runs(quiet):
        pauses[start:end] = end - start >= SHORTEST_PAUSE
    edges = monotonic_edges(affinity).tolist()[1:-1]
    spans = [TokenSpan(token, *span, score) for token, span, score in zip(tokens, pairwise(edges), scores, strict=True)]
    return [_trimmed(as_word(group, tokenizer, FRAME_SECONDS), pauses) for group in by_word(spans, tokenizer)]


def monotonic_edges(affinity: np.ndarray) -> np.ndarray:
    """[rows + 1]: divides the frames among the rows of [rows, frames], in order, for the largest sum."""
    rows, frames = affinity.shape
    totals, places = np.pad(affinity.cumsum(1), ((0, 0), (1, 0))), np.arange(frames + 1)
    least = int(frames >= rows)  # frames for each row
    best, starts = totals[0].copy(), np.zeros((rows, frames + 1), np.int32)
    for row in range(1, rows):
        best[:least] = -np.inf
        before = best - totals[row]
        leading = np.maximum.accumulate(before)
        starts[row] = np.roll(np.maximum.accumulate(np.where(before == leading, places, 0)), least)
        best = np.roll(leading, least) + totals[row]
    edges = [frames]
    for row in reversed(range(rows)):
        edges.append(int(starts[row, edges[-1]]))
    return np.array(edges[::-1])


def _trimmed(word: Word, pauses: np.ndarray) -> Word:
    """Attention gives every pause to some word. The word is the longest stretch of sound within its frames."""
    first, last = round(word.start / FRAME_SECONDS), round(word.end / FRAME_SECONDS)
    sounds = runs(~pauses[first:last])
    if not len(sounds):
        return word
    start, end = (first + sounds[np.diff(sounds).argmax()]).tolist()
    return word._replace(start=round(start * FRAME_SECONDS, 3), end=round(end * FRAME_SECONDS, 3))
