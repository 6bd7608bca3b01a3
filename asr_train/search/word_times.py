"""When each word of a hypothesis of CTC or a transducer was said, and how sure the model is of it."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torchaudio.functional import TokenSpan, forced_align, merge_tokens

from asr_train.core.seeds import uniforms
from asr_train.search.hypothesis import Emission, Word
from asr_train.text.punctuation import opens
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import Tokenizer

_WIDE_STOPS = set("。？！，、；：")  # no space follows these, but a quote that does opens the next word


class Clock(NamedTuple):
    frame_seconds: float
    end: float = math.inf  # of the audio. A streaming model may write a word in the silence after it

    def span(self, first: int, after: int) -> tuple[float, float]:
        """When these frames start and end."""
        start = min(first * self.frame_seconds, max(self.end - self.frame_seconds, 0))
        return round(start, 3), round(min(after * self.frame_seconds, self.end), 3)


def emitted_words(emissions: Sequence[Emission], tokenizer: Tokenizer, clock: Clock) -> list[Word]:
    """A word lasts from the frame in which its first token was written to that of its last."""
    spans = [TokenSpan(token, frame, frame + frames, score) for token, frame, score, frames in emissions]
    return [as_word(each, tokenizer, clock) for each in by_word(spans, tokenizer)]


def timed_words(scores: Tensor, tokens: list[int], blank: int, tokenizer: Tokenizer, clock: Clock) -> list[Word]:
    """A word spans its tokens' frames in the best alignment, and its confidence is their geometric mean probability."""
    if not tokens:
        return []
    if len(scores) < len(tokens) + sum(map(operator.eq, tokens, tokens[1:])):
        repeats = 1 + 2 * len(tokens) // len(scores)  # a language model added spaces
        scores = scores.repeat_interleave(repeats, 0)
        clock = Clock(clock.frame_seconds / repeats, clock.end)
        # Repeated frames make paths tie exactly, and between two equal moves forced_align takes a third, worse one.
        scores = scores + 1e-9 * torch.from_numpy(uniforms(0, scores.numel())).view(scores.shape)
    (path,), (path_scores,) = forced_align(scores[None].contiguous(), torch.tensor([tokens]), blank=blank)
    groups = by_word(merge_tokens(path, path_scores, blank), tokenizer)
    return [as_word(spans, tokenizer, clock) for spans in groups]


def as_word(spans: list[TokenSpan], tokenizer: Tokenizer, clock: Clock) -> Word:
    return Word(
        tokenizer.decode([span.token for span in spans]),
        *clock.span(spans[0].start, spans[-1].end),
        round(math.exp(sum(span.score for span in spans) / len(spans)), 4),
    )


def by_word(spans: list[TokenSpan], tokenizer: Tokenizer) -> list[list[TokenSpan]]:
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
    return [word[-1].end for word in by_word(spans, tokenizer)]


def _whole_characters(spans: list[TokenSpan], tokenizer: Tokenizer) -> Iterator[tuple[list[TokenSpan], str]]:
    """A token may be only one byte of a character. Each group of tokens comes with its text."""
    group: list[TokenSpan] = []
    for span, following in zip_longest(spans, spans[1:]):
        group.append(span)
        text = tokenizer.decode([each.token for each in group])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or not following or tokenizer.begins_word[following.token]:
            yield group, text
            group = []
