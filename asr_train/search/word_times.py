"""When each word of a CTC hypothesis was said, and how sure the model is of it."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torchaudio.functional import forced_align, merge_tokens

from asr_train.core.seeds import uniforms
from asr_train.search.hypothesis import Word
from asr_train.text.normalise import is_unspaced


def timed_words(scores: Tensor, tokens: list[int], blank: int, pieces: Sequence[str], seconds: float) -> list[Word]:
    """A word spans its tokens' frames in the best alignment, and its confidence is their geometric mean probability."""
    if not tokens:
        return []
    if len(scores) < len(tokens) + sum(map(operator.eq, tokens, tokens[1:])):
        scores = scores.repeat_interleave(1 + 2 * len(tokens) // len(scores), 0)  # a language model added spaces
        # Repeated frames make paths tie exactly, and between two equal moves forced_align takes a third, worse one.
        scores = scores + 1e-9 * torch.from_numpy(uniforms(0, scores.numel())).view(scores.shape)
    (path,), (path_scores,) = forced_align(scores[None].contiguous(), torch.tensor([tokens]), blank=blank)
    groups, ended = [], True
    for span in merge_tokens(path, path_scores, blank):
        piece = pieces[span.token]
        if text := piece.strip():
            if ended or piece[0] == " " or is_unspaced(text[0]):
                groups.append([span])
            else:
                groups[-1].append(span)
        ended = piece == " " or is_unspaced(piece[-1:]) or (ended and not text)
    frame = seconds / len(scores)
    return [
        Word(
            "".join(pieces[span.token] for span in spans).strip(),
            round(spans[0].start * frame, 3),
            round(spans[-1].end * frame, 3),
            round(math.exp(sum(span.score for span in spans) / len(spans)), 4),
        )
        for spans in groups
    ]
