"""Draws transcripts at random. Each depends on its own seed, and on nothing else in its batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asr_train.core.seeds import uniforms
from asr_train.search import ctc
from asr_train.search.generation import Generation, advance


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0

    def choose(self, logits: Tensor, draws: np.ndarray) -> Tensor:
        """[..., classes] and [..., draws] of numbers in [0, 1) -> [..., draws] of classes."""
        shares = (logits / self.temperature).softmax(-1)
        order = None
        if self.top_p < 1:  # the fewest classes that together reach top_p
            shares, order = shares.sort(descending=True, stable=True)
            shares = shares * (shares.cumsum(-1) - shares < self.top_p)
        ends = shares.double().cumsum(-1)
        points = torch.from_numpy(draws).to(ends.device) * ends[..., -1:]
        chosen = torch.searchsorted(ends, points.contiguous(), right=True).clamp_max(ends.shape[-1] - 1)
        if order is None:
            return chosen
        return order.gather(-1, chosen)

    def from_ctc(self, scores: Tensor, blank: int, seeds: np.ndarray) -> list[list[int]]:
        """[frames, classes] -> a transcript for each seed. Frames are independent, so this samples sequences too."""
        return [ctc.collapse(path, blank) for path in self.choose(scores, uniforms(seeds, len(scores)).T).T.tolist()]

    def from_decoder(self, generation: Generation, seeds: np.ndarray) -> list[list[int]]:
        """[rows, group] of seeds -> rows * group transcripts, each with its end token unless it met the limit."""
        owners = np.arange(len(seeds)).repeat(seeds.shape[1]).tolist()
        draws = uniforms(seeds.ravel(), max(generation.limits))
        written: list[list[int]] = [[] for _ in owners]
        growing = list(range(len(owners)))
        parents = owners
        logits = generation.logits
        for position in range(draws.shape[1]):
            tokens = self.choose(logits[parents], draws[growing, position, None])[:, 0].tolist()
            going_on = []
            for sample, parent, token in zip(growing, parents, tokens, strict=True):
                written[sample].append(token)
                if token != generation.end and position + 1 < generation.limits[owners[sample]]:
                    going_on.append((sample, parent))
            if not going_on:
                break
            growing, parents = map(list, zip(*going_on, strict=True))
            logits = advance(generation, [written[sample][-1] for sample in growing], parents, logits)
            parents = list(range(len(growing)))
        return written
