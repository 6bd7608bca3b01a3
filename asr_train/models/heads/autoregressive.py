"""What all heads share that write a transcript token by token: ours, Whisper's decoder and a language model."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.heads.base import ActionScores, Groups, Head, Policy, flattened
from asr_train.models.outputs import Encoded
from asr_train.search.banning import generation_without
from asr_train.search.generation import Generation, beam_search, sequence_scores
from asr_train.search.guard import guarded_search
from asr_train.search.hypothesis import Hypothesis, SearchOptions
from asr_train.search.loops import token_limit
from asr_train.search.sampling import Sampling

# So that a decoder which loops is cut short, a policy may write twice the row's own tokens and this many more.
SPARE_TOKENS = 16
_FEWEST_ACTIVE = 0.75  # the share of the rows, down to which those that have ended are carried along


class Autoregressive(Head):
    """A head that predicts each token from the audio and the tokens before it."""

    end: int  # the token that ends a transcript

    @abstractmethod
    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        """A generation for decoding, in which some tokens may be suppressed."""

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        """A generation from the very distribution that `token_logits` gives."""
        return self.start_generation(encoded, batch)

    @abstractmethod
    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        """[targets, positions, classes]: at each position, the prediction of that token of the target.

        `owners` has each target's row in the batch.
        """

    def is_text(self, token: int) -> bool:
        """Whether a token that it writes is a part of the text, unlike a timestamp."""
        return True

    def search(self, encoded: Encoded, batch: Batch, options: SearchOptions) -> list[list[Hypothesis]]:
        generation = generation_without(self.start_generation(encoded, batch), options.banned)
        return guarded_search(generation, options, [row.samples for row in batch.rows], self.is_text)

    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        return sequence_scores(self.start_generation(encoded, batch), candidates)

    def confidences(self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis]) -> list[float]:
        """The search has found the probabilities already. The end token counts as one of the tokens."""
        return [math.exp(each.log_probability / (len(each.tokens) + 1)) for each in best]

    def as_policy(self) -> Policy | None:
        return AutoregressivePolicy(self)


class AutoregressivePolicy(Policy):
    """A decoder as a policy. Each token is an action; so is the end token, which a transcript lacks if cut short."""

    def __init__(self, head: Autoregressive) -> None:
        self.head = head

    def actions(self, tokens: Sequence[int]) -> list[int]:
        return [*tokens, self.head.end]

    def tokens(self, actions: list[int]) -> list[int]:
        if actions[-1] == self.head.end:
            return actions[:-1]
        return actions

    def score(self, encoded: Encoded, batch: Batch, groups: Groups, temperature: float = 1.0) -> ActionScores:
        owners, transcripts = flattened(groups)
        logits = self.head.token_logits(encoded, batch, transcripts, owners)
        targets = batch.padded(transcripts, -100)
        losses = F.cross_entropy(logits.flatten(0, 1).float() / temperature, targets.flatten(), reduction="none")
        shape = (len(groups), -1, targets.shape[1])
        return ActionScores(-losses.view(shape), (targets >= 0).view(shape))

    def sample(self, encoded: Encoded, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        samples = sampling.from_decoder(self._start(encoded, batch), seeds)
        size = seeds.shape[1]
        return [samples[first : first + size] for first in range(0, len(samples), size)]

    def likeliest(self, encoded: Encoded, batch: Batch, beam: int) -> Groups:
        generation = self._start(encoded, batch)
        return [
            [self.actions(each.tokens)[:limit] for each in found]
            for found, limit in zip(beam_search(generation, beam), generation.limits, strict=True)
        ]

    def _start(self, encoded: Encoded, batch: Batch) -> Generation:
        generation = self.head.start_sampling(encoded, batch)
        wanted = (2 * batch.token_lengths + SPARE_TOKENS).tolist()
        return generation._replace(limits=list(map(min, generation.limits, wanted)))


def token_limits(batch: Batch, room: Sequence[int]) -> list[int]:
    """How many tokens each row may get, if its decoder has `room` for so many."""
    wanted = (token_limit(row.samples) for row in batch.rows)
    return list(map(min, room, wanted))


class HypothesesByRow:
    """A layout that lets all hypotheses of a row attend to one copy of its keys and values.

    Cross-attention treats each query on its own, so a row's hypotheses can pass for positions of one sequence. The keys
    and values are then never reordered. For a large model and a batch they are many gigabytes.
    """

    def __init__(self, rows: int) -> None:
        self.owners = list(range(rows))  # each hypothesis's row
        self.rows = rows
        self.columns = 1  # the most hypotheses that a row has
        self.places: Tensor | None = None  # of the hypotheses in that grid; None while they fill it in order

    def follow(self, parents: Tensor) -> slice | Tensor:
        """Follows a step of the search. Returns the rows to keep, since others have ended.

        Narrowing to a slice copies nothing. Rows that have ended within it are dropped once they are many.
        """
        owners = [self.owners[parent] for parent in parents.tolist()]
        kept = sorted(set(owners))
        span = range(kept[0], kept[-1] + 1)
        rows: slice | Tensor
        if len(kept) > _FEWEST_ACTIVE * len(span):
            kept = list(span)
            rows = slice(span.start, span.stop)
        else:
            rows = torch.tensor(kept, device=parents.device)
        numbers = {row: number for number, row in enumerate(kept)}
        self.owners = [numbers[owner] for owner in owners]
        self.rows = len(kept)
        self.columns = max(Counter(owners).values())
        taken = [0] * self.rows
        places = []
        for owner in self.owners:
            places.append(owner * self.columns + taken[owner])
            taken[owner] += 1
        self.places = None
        if places != list(range(self.rows * self.columns)):
            self.places = torch.tensor(places, device=parents.device)
        return rows

    def together(self, states: Tensor) -> Tensor:
        """[hypotheses, positions, width] -> [rows, hypotheses of a row * positions, width]"""
        if self.places is not None:
            states = states.new_zeros(self.rows * self.columns, *states.shape[1:]).index_copy_(0, self.places, states)
        return states.reshape(self.rows, -1, states.shape[2])

    def apart(self, states: Tensor) -> Tensor:
        """The reverse of `together`."""
        states = states.reshape(self.rows * self.columns, -1, states.shape[2])
        if self.places is None:
            return states
        return states[self.places]
