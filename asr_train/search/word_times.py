"""When each word of a hypothesis was said, and how sure the model is of it.

A transducer's times come from its search, CTC's from a forced alignment, and a decoder's from where it attends.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import TokenSpan, forced_align, merge_tokens

from asr_train.audio.levels import FRAME_SECONDS, runs
from asr_train.core.seeds import uniforms
from asr_train.search.hypothesis import Emission, Word
from asr_train.text.scripts import is_a_word, is_only_marks, mixed_units, opens
from asr_train.text.tokenizers import Tokenizer

_WIDE_STOPS = set("。？！，、；：")  # no space follows these, but a quote that does opens the next word
# In frames of FRAME_SECONDS:
_SHORTEST_PAUSE = 8  # the closure of a stop consonant is shorter
_LONGEST_SYLLABLE = 25
_LONGEST_LETTER = 5

Trim = Callable[[Word], Word]  # narrows a word's times


class Clock(NamedTuple):
    """Turns frames into seconds."""

    frame_seconds: float
    end: float = math.inf  # of the audio. A streaming model may write a word in the silence after it

    def span(self, first: int, after: int) -> tuple[float, float]:
        """When these frames start and end."""
        start = min(first * self.frame_seconds, max(self.end - self.frame_seconds, 0))
        return round(start, 3), round(min(after * self.frame_seconds, self.end), 3)


def emitted_words(emissions: Sequence[Emission], tokenizer: Tokenizer, clock: Clock) -> list[Word]:
    """Times each word from the frame in which its first token was written to that of its last."""
    spans = [TokenSpan(token, frame, frame + frames, score) for token, frame, score, frames in emissions]
    return _words(spans, tokenizer, clock)


def timed_words(scores: Tensor, tokens: list[int], blank: int, tokenizer: Tokenizer, clock: Clock) -> list[Word]:
    """Times each word by the best alignment of the tokens with [frames, classes] of CTC log-probabilities."""
    if not tokens:
        return []
    needed_frames = len(tokens) + sum(first == second for first, second in pairwise(tokens))
    if len(scores) < needed_frames:  # a language model added spaces
        repeats = 1 + 2 * len(tokens) // len(scores)
        scores = scores.repeat_interleave(repeats, 0)
        clock = Clock(clock.frame_seconds / repeats, clock.end)
        # Repeated frames make paths tie exactly, and between two equal moves forced_align takes a third, worse one.
        scores = scores + 1e-9 * torch.from_numpy(uniforms(0, scores.numel())).view(scores.shape)
    paths, path_scores = forced_align(scores[None].contiguous(), torch.tensor([tokens]), blank=blank)
    return _words(merge_tokens(paths[0], path_scores[0], blank), tokenizer, clock)


def _unchanged(word: Word) -> Word:
    return word


def _words(spans: list[TokenSpan], tokenizer: Tokenizer, clock: Clock, trim: Trim = _unchanged) -> list[Word]:
    """The words that these tokens spell, each with the time in which it is spoken."""
    return _with_marks_attached([_word(group, tokenizer, clock, trim) for group in _by_word(spans, tokenizer)])


def _word(spans: list[TokenSpan], tokenizer: Tokenizer, clock: Clock, trim: Trim) -> Word:
    """A word without the time of its marks, which a model may write at any point of the pause beside it."""
    whole = _as_word(spans, tokenizer, clock)
    parts = [whole]
    if len(spans) > 1:
        parts = [_as_word(group, tokenizer, clock) for group, _ in _whole_characters(spans, tokenizer)]
    spoken = [part for part in parts if not is_only_marks(part.word)]
    if not spoken:
        return whole
    is_phrase = len(mixed_units(whole.word)) > 1
    if not is_phrase or "".join(part.word for part in parts) != whole.word:
        return trim(whole._replace(start=spoken[0].start, end=spoken[-1].end))
    # A phrase of a script without spaces may last for many seconds, and have pauses in it.
    parts = _with_marks_attached(list(map(trim, parts)))
    start = parts[0].start
    from_start = tuple(part._replace(start=part.start - start, end=part.end - start) for part in parts)
    return whole._replace(start=start, end=parts[-1].end, parts=from_start)


def _with_marks_attached(words: list[Word]) -> list[Word]:
    """Moves each word that is only marks to the end of the word before it, or if it opens, to the next one's start."""
    spoken = [word for word in words if not is_only_marks(word.word)]
    if not spoken:
        return words
    attached = []
    passed = 0  # of the spoken words
    has_opened = False
    for word in words:
        if not is_only_marks(word.word):
            attached.append(word)
            passed += 1
            has_opened = False
            continue
        has_opened |= not passed or (bool(word.word) and opens(word.word))
        moment = spoken[passed - 1].end
        if has_opened and passed < len(spoken):
            moment = spoken[passed].start
        attached.append(word._replace(start=moment, end=moment))
    return attached


def _as_word(spans: list[TokenSpan], tokenizer: Tokenizer, clock: Clock) -> Word:
    """What these tokens spell, from the first to the last. Its confidence is their geometric mean probability."""
    text = tokenizer.decode([span.token for span in spans])
    start, end = clock.span(spans[0].start, spans[-1].end)
    confidence = math.exp(sum(span.score for span in spans) / len(spans))
    return Word(text, start, end, round(confidence, 4))


def _by_word(spans: list[TokenSpan], tokenizer: Tokenizer) -> list[list[TokenSpan]]:
    """Groups tokens into words. Each Chinese or Japanese character is a word."""
    words: list[list[TokenSpan]] = []
    has_ended = True
    before = ""
    for group, text in _whole_characters(spans, tokenizer):
        has_ended |= tokenizer.begins_word[group[0].token]
        if text:
            if has_ended or is_a_word(text[0]) or (opens(text) and before in _WIDE_STOPS):
                words.append([])
            words[-1] += group
            has_ended = is_a_word(text[-1])
            before = text[-1]
    return words


def word_ends(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """For each word, the number of tokens up to its end."""
    spans = [TokenSpan(token, place, place + 1, 0.0) for place, token in enumerate(tokens)]
    return [word[-1].end for word in _by_word(spans, tokenizer)]


def _whole_characters(spans: list[TokenSpan], tokenizer: Tokenizer) -> Iterator[tuple[list[TokenSpan], str]]:
    """Groups tokens into whole characters, each group with its text. A token may be only one byte of a character."""
    group: list[TokenSpan] = []
    for span, following in zip_longest(spans, spans[1:]):
        group.append(span)
        text = tokenizer.decode([each.token for each in group])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or not following or tokenizer.begins_word[following.token]:
            yield group, text
            group = []


def attended_words(
    attention: np.ndarray, tokens: list[int], scores: list[float], quiet: np.ndarray, tokenizer: Tokenizer
) -> list[Word]:
    """Times each word by a decoder's cross-attention. `quiet` is true for each frame without sound.

    `attention` is [heads, tokens + 2, frames], with a row for what precedes the text and one for what follows it.
    """
    pauses = np.zeros(len(quiet), bool)
    for start, end in runs(quiet):
        pauses[start:end] = end - start >= _SHORTEST_PAUSE
    # Each frame's weights are standardised over the rows, since some frames draw the attention of them all.
    affinity = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-9)
    edges = monotonic_edges(affinity.mean(0, np.float64)).tolist()[1:-1]
    spans = []
    for token, (start, end), score in zip(tokens, pairwise(edges), scores, strict=True):
        spans.append(TokenSpan(token, start, end, score))
    weights = np.zeros(len(quiet))  # [frames]: the attention of the token that each belongs to
    for row, span in enumerate(spans, 1):
        weights[span.start : span.end] = attention[:, row, span.start : span.end].mean(0)
    return _words(spans, tokenizer, Clock(FRAME_SECONDS), partial(_trimmed, pauses=pauses, weights=weights))


def monotonic_edges(affinity: np.ndarray) -> np.ndarray:
    """Divides the frames among the rows of [rows, frames], in order, for the largest sum. Returns [rows + 1] edges."""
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


def _trimmed(word: Word, pauses: np.ndarray, weights: np.ndarray) -> Word:
    """Narrows a word to a long stretch of sound that it attends to, since the path gives every pause to some word."""
    first = round(word.start / FRAME_SECONDS)
    last = round(word.end / FRAME_SECONDS)
    sounds = (first + runs(~pauses[first:last])).tolist()
    if not sounds:
        return word
    start, end = max(sounds, key=lambda each: weights[each[0] : each[1]].sum() * (each[1] - each[0]))
    peak = start + int(weights[start:end].argmax())
    reach = _LONGEST_SYLLABLE + _LONGEST_LETTER * len(word.word)
    start = max(start, peak - reach)
    end = min(end, peak + reach)
    return word._replace(start=round(start * FRAME_SECONDS, 3), end=round(end * FRAME_SECONDS, 3))
