"""When each word was said, from where a decoder attends as it writes."""

from itertools import pairwise

import numpy as np
from torchaudio.functional import TokenSpan

from asr_train.audio.levels import FRAME_SECONDS, runs
from asr_train.search.hypothesis import Word
from asr_train.search.word_times import Clock, as_word, by_word
from asr_train.text.punctuation import is_only_marks
from asr_train.text.tokenizers import Tokenizer

SHORTEST_PAUSE = 8  # frames; the closure of a stop consonant is shorter
LONGEST_SYLLABLE, LONGEST_LETTER = 25, 5  # frames


def attended_words(
    attention: np.ndarray, tokens: list[int], scores: list[float], quiet: np.ndarray, tokenizer: Tokenizer
) -> list[Word]:
    """`attention` is [heads, tokens + 2, frames], with a row for what precedes the text and one for what follows it."""
    pauses = np.zeros(len(quiet), bool)
    for start, end in runs(quiet):
        pauses[start:end] = end - start >= SHORTEST_PAUSE
    # Each frame's weights are standardised over the rows, since some frames draw the attention of them all.
    affinity = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-9)
    edges = monotonic_edges(affinity.mean(0, np.float64)).tolist()[1:-1]
    spans = [TokenSpan(token, *span, score) for token, span, score in zip(tokens, pairwise(edges), scores, strict=True)]
    weights = np.zeros(len(quiet))  # [frames]: the attention of the token that each belongs to
    for row, span in enumerate(spans, 1):
        weights[span.start : span.end] = attention[:, row, span.start : span.end].mean(0)
    return [_trimmed(_spoken(group, tokenizer), pauses, weights) for group in by_word(spans, tokenizer)]


def monotonic_edges(affinity: np.ndarray) -> np.ndarray:
    """[rows + 1]: divides the frames among the rows of [rows, frames], in order, for the largest sum."""
    rows, frames = affinity.shape
    totals = np.pad(affinity.cumsum(1), ((0, 0), (1, 0)))
    places = np.arange(frames + 1)
    least = int(frames >= rows)  # frames for each row
    best = totals[0].copy()
    starts = np.zeros((rows, frames + 1), np.int32)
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


def _spoken(spans: list[TokenSpan], tokenizer: Tokenizer) -> Word:
    """A mark after a word gives it no time, since the decoder then attends to the pause and to what follows that."""
    sounding = (span for span in reversed(spans) if not is_only_marks(tokenizer.decode([span.token])))
    return as_word(spans, tokenizer, Clock(FRAME_SECONDS))._replace(
        end=round(next(sounding, spans[-1]).end * FRAME_SECONDS, 3)
    )


def _trimmed(word: Word, pauses: np.ndarray, weights: np.ndarray) -> Word:
    """The path gives every pause and noise to some word. The word is a long stretch of sound that it attends to."""
    first = round(word.start / FRAME_SECONDS)
    last = round(word.end / FRAME_SECONDS)
    sounds = (first + runs(~pauses[first:last])).tolist()
    if not sounds:
        return word
    start, end = max(sounds, key=lambda each: weights[each[0] : each[1]].sum() * (each[1] - each[0]))
    peak = start + int(weights[start:end].argmax())
    reach = LONGEST_SYLLABLE + LONGEST_LETTER * len(word.word)
    start = max(start, peak - reach)
    end = min(end, peak + reach)
    return word._replace(start=round(start * FRAME_SECONDS, 3), end=round(end * FRAME_SECONDS, 3))
