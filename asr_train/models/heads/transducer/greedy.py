"""Greedy search of a transducer for a whole batch. Each step takes every row to its next token, and reads once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.search.banning import without_tokens
from asr_train.search.beam import Path, TransducerBeam

_FRAMES_AHEAD = 8  # most frames are blank, and a blank leaves the predictor as it is

# Takes paths, and [paths, frames] of places among the batch's frames. Gives the joiner's logits there.
Joined = Callable[[Sequence[Path], np.ndarray], Tensor]


class _Best(NamedTuple):
    """The likeliest choice at each of [rows, frames]."""

    tokens: np.ndarray
    token_scores: np.ndarray
    durations: np.ndarray
    scores: np.ndarray  # of the token with its duration


def advance_greedily(
    beams: Sequence[TransducerBeam], offsets: np.ndarray, joined: Joined, durations: Sequence[int]
) -> None:
    """Takes each beam's only path through its frames. `offsets` leads from a beam's frames to the batch's."""
    paths = [beam.paths[0] for beam in beams]
    frames = np.array([path.frame for path in paths])
    ends = np.array([beam.frames for beam in beams])
    scores = np.zeros(len(beams))
    ahead = np.arange(1 if durations else _FRAMES_AHEAD)  # durations skip the blanks themselves
    active = np.flatnonzero(frames < ends)
    while len(active):
        wanted = frames[active, None] + ahead
        last = ends[active, None] - 1
        logits = joined([paths[row] for row in active], offsets[active, None] + np.minimum(wanted, last))
        best = _best(logits, beams[0], durations)
        is_token = best.tokens != beams[0].blank
        stops = (is_token | (wanted == last) | (ahead == ahead[-1])).argmax(1)
        at_stops = (np.arange(len(active)), stops)
        scores[active] += best.scores.cumsum(1)[at_stops]
        frames[active] += stops + best.durations[at_stops].clip(1)
        for place in np.flatnonzero(is_token[at_stops]).tolist():
            row = active[place]
            at = (place, stops[place])
            written = (int(best.tokens[at]), float(best.token_scores[at]), int(best.durations[at]))
            frames[row] = beams[row].write_greedily(int(wanted[at]), *written)
        active = active[frames[active] < ends[active]]
    for beam, frame, score in zip(beams, frames.tolist(), scores.tolist(), strict=True):
        beam.skip_greedily(frame, score)


def _best(logits: Tensor, beam: TransducerBeam, durations: Sequence[int]) -> _Best:
    by_class, by_duration = logits.float().split([logits.shape[2] - len(durations), len(durations)], 2)
    found = [*without_tokens(by_class.log_softmax(2), beam.banned, beam.blank).max(2)]
    if durations:
        found += by_duration.log_softmax(2).max(2)
    token_scores, tokens, *lasting = torch.stack([each.float() for each in found]).cpu().double().numpy()
    scores = token_scores
    frames = np.zeros(scores.shape, int)
    if lasting:
        scores = token_scores + lasting[0]
        frames = np.array(durations)[lasting[1].astype(int)]
    is_valid = ~np.isnan(scores)
    tokens = np.where(is_valid, tokens, beam.blank).astype(int)
    return _Best(tokens, token_scores, frames * is_valid, np.where(is_valid, scores, -np.inf))
