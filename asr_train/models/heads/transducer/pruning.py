"""Finds the narrow band of the lattice in which the real joiner is computed, with a joiner that only adds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.models.heads.transducer.lattice import Lattice

_PREDICTOR_ALONE = 0.25  # its share of each score, which keeps the predictor a language model


def simple_scores(heard: Tensor, expected: Tensor, targets: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """The blanks and labels of a lattice whose logits at (t, u) are heard[t] + expected[u].

    `heard` is [rows, frames, classes], `expected` is [rows, tokens + 1, classes] and `targets` is [rows, tokens + 1].
    """
    with torch.autocast("cpu" if heard.is_cpu else "cuda", enabled=False):
        heard = heard.float().log_softmax(2)
        expected = expected.float().log_softmax(2)
        # The sum over classes is a matrix product, so no tensor of frames x tokens x classes is made.
        normalisers = (heard.exp() @ expected.exp().mT).clamp_min(torch.finfo(torch.float32).tiny).log()
    blanks = heard[:, :, blank, None] - normalisers
    labels = heard.gather(2, targets[:, None].expand_as(normalisers)) - normalisers
    return (
        expected[:, None, :, blank].add(blanks, alpha=1 - _PREDICTOR_ALONE),
        expected.gather(2, targets[:, :, None]).mT.add(labels, alpha=1 - _PREDICTOR_ALONE),
    )


def band(visits: Tensor, lattice: Lattice, size: int) -> Tensor:
    """[rows, frames, size]: each frame's most visited run of token positions, moved until a path leads through all."""
    _, length, positions = visits.shape
    offsets = torch.arange(min(size, positions), device=visits.device)
    # Where several runs hold all visits, rounding must not choose, since it differs from batch to batch.
    preference = 1 - 0.1 * ((offsets + 0.75) / size - 0.5).square()
    starts = (visits.unfold(2, len(offsets), 1) * preference).sum(3).argmax(2)
    most_rise = 1 if lattice.one_token_a_frame else size - 1
    reachable = most_rise * torch.arange(length, device=visits.device)
    last = (lattice.tokens + 1 - size).clamp_min(0)[:, None]
    needed = last - most_rise * (lattice.frames[:, None] - 1) + reachable  # to get to the last start in time
    starts = starts.minimum(reachable).maximum(needed).minimum(last).cummax(1).values
    starts = (starts - reachable).flip(1).cummax(1).values.flip(1) + reachable  # begins a steep rise earlier
    return starts[:, :, None] + offsets


def arc_scores(logits: Tensor, targets: Tensor, places: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """The blanks and labels of the whole lattice, from [rows, frames, size, classes] at the band's `places`."""
    rows, length, _ = places.shape
    wanted = targets.gather(1, places.flatten(1)).view_as(places)
    picked = logits.float().log_softmax(3).gather(3, F.pad(wanted[..., None], (1, 0), value=blank))
    outside = picked.new_full((rows, length, targets.shape[1]), -torch.inf)
    return outside.scatter(2, places, picked[..., 0]), outside.scatter(2, places, picked[..., 1])
