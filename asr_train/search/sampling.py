"""Draws transcripts at random. Each depends on its own seed, and on nothing else in its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from asr_train.core.seeds import uniforms
from asr_train.search.generation import Generation, advance


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    def choose(self, logits: Tensor, draws: np.ndarray) -> Tensor:
        """Picks classes: [..., classes] of logits and [..., draws] of numbers in [0, 1) -> [..., draws]."""
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)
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
        """Draws a transcript for each seed from [frames, classes]. CTC's frames are independent."""
        draws = uniforms(seeds, len(scores)).T  # [frames, seeds]
        alignments = self.choose(scores, draws).T.tolist()
        return [collapse(alignment, blank) for alignment in alignments]

    def from_decoder(self, generation: Generation, seeds: np.ndarray) -> list[list[int]]:
        """Draws a transcript for each of the [rows, group] seeds, with its end token unless it met the limit."""
        owners = np.arange(len(seeds)).repeat(seeds.shape[1]).tolist()
        draws = uniforms(seeds.ravel(), max(generation.limits))
        transcripts: list[list[int]] = [[] for _ in owners]
        parents = dict(
            enumerate(owners)
        )  # for each sample that has not ended, the row of the logits for its next token
        logits = generation.logits
        for position in range(draws.shape[1]):
            tokens = self.choose(logits[list(parents.values())], draws[list(parents), position, None])[:, 0].tolist()
            unfinished = []
            for sample, token in zip(parents, tokens, strict=True):
                transcripts[sample].append(token)
                if token != generation.end and position + 1 < generation.limits[owners[sample]]:
                    unfinished.append(sample)
            if not unfinished:
                break
            last_tokens = [transcripts[sample][-1] for sample in unfinished]
            logits = advance(generation, last_tokens, [parents[sample] for sample in unfinished], logits)
            parents = {sample: row for row, sample in enumerate(unfinished)}
        return transcripts


def collapse(alignment: Sequence[int], blank: int) -> list[int]:
    """The tokens of a CTC alignment: repeats are merged, and blanks removed."""
    return [token for token, _ in groupby(alignment) if token != blank]
