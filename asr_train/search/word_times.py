"""When each word of a CTC hypothesis was said, and how sure the model is of it."""

import math
import operator
from collections.abc import Iterator
from itertools import zip_longest

import torch
from torch import Tensor
from torchaudio.functional import TokenSpan, forced_align, merge_tokens

from asr_train.core.seeds import uniforms
from asr_train.search.hypothesis import Word
from asr_train.text.punctuation import opens
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import Tokenizer

_WIDE_STOPS = set("。？！，、；：")  # no space follows these, but a quote that does opens the next word


def timed_words(scores: Tensor, tokens: list[int], blank: int, tokenizer: Tokenizer, seconds: float) -> list[Word]:
    """A word spans its tokens' frames in the best alignment, and its confidence is their geometric mean probability."""
    if not tokens:
        return []
    if len(scores) < len(tokens) + sum(map(operator.eq, tokens, tokens[1:])):
        scores = scores.repeat_interleave(1 + 2 * len(tokens) // len(scores), 0)  # a language model added spaces
        # Repeated frames make paths tie exactly, and between two equal moves forced_align takes a third, worse one.
        scores = scores + 1e-9 * torch.from_numpy(uniforms(0, scores.numel())).view(scores.shape)
    (path,), (path_scores,) = forced_align(scores[None].contiguous(), torch.tensor([tokens]), blank=blank)
    groups = by_word(merge_tokens(path, path_scores, blank), tokenizer)
    return [as_word(spans, tokenizer, seconds / len(scores)) for spans in groups]


def as_word(spans: list[TokenSpan], tokenizer: Tokenizer, frame_seconds: float) -> Word:
    return Word(
        tokenizer.decode([span.token for span in spans]),
        round(spans[0].start * frame_seconds, 3),
        round(spans[-1].end * frame_seconds, 3),
        round(math.exp(sum(span.score for span in spans) / len(spans)), 4),
    )


def by_word(spans: list[TokenSpan], tokenizer: Tokenizer) -> list[list[TokenSpan]]:
    words: list[list[TokenSpan]] = []
    has_ended, before = True, ""
    for group, text in _whole_characters(spans, tokenizer):
        has_ended |= tokenizer.begins_word[group[0].token]
        if text:
            if has_ended or is_a_word(text[0]) or (opens(text) and before in _WIDE_STOPS):
                words.append([])
            words[-1] += group
            has_ended, before = is_a_word(text[-1]), text[-1]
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
