"""Search over one clip's CTC log-probabilities, [frames, classes] on the host."""

import heapq
import math
from collections import defaultdict
from itertools import groupby

import torch
from torch import Tensor

from asr_train.search.hypothesis import Hypothesis


def greedy(scores: Tensor, blank: int) -> Hypothesis:
    """The likeliest path, with repeats merged and blanks removed."""
    best, path = scores.max(-1)
    return Hypothesis(collapse(path.tolist(), blank), best.sum().item())


def collapse(path: list[int], blank: int) -> list[int]:
    return [token for token, _ in groupby(path) if token != blank]


def log_likelihood(scores: Tensor, tokens: list[int], blank: int) -> float:
    """Over all paths."""
    sizes = torch.tensor(len(scores)), torch.tensor(len(tokens))
    return -torch.nn.functional.ctc_loss(scores, torch.tensor(tokens, dtype=torch.long), *sizes, blank, "sum").item()


def prefix_beam(scores: Tensor, blank: int, beam: int) -> list[Hypothesis]:
    """Best first. A score sums over all of a sequence's paths that stayed within the beam."""
    # Each prefix's probability of ending in a blank and in its last token, rescaled in every frame.
    prefixes: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    log_scale = 0.0
    top = scores.double().exp().topk(min(beam + 1, scores.shape[1]))
    for probabilities, tokens in zip(top.values.tolist(), top.indices.tolist(), strict=True):
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_token) in prefixes.items():
            for probability, token in zip(probabilities, tokens, strict=True):
                if token == blank:
                    grown[prefix][0] += (in_blank + in_token) * probability
                elif prefix and token == prefix[-1]:
                    grown[prefix][1] += in_token * probability
                    grown[(*prefix, token)][1] += in_blank * probability
                else:
                    grown[(*prefix, token)][1] += (in_blank + in_token) * probability
        kept = heapq.nlargest(beam, grown.items(), key=lambda item: sum(item[1]))
        scale = sum(kept[0][1])
        if not scale > 0:  # the model's scores are NaN
            return [Hypothesis([], -math.inf)]
        prefixes = {prefix: [part / scale for part in parts] for prefix, parts in kept if sum(parts) / scale}
        log_scale += math.log(scale)
    return [Hypothesis(list(prefix), log_scale + math.log(sum(parts))) for prefix, parts in prefixes.items()]
