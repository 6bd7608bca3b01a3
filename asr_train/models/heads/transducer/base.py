"""What our transducer shares with pretrained ones: the search's calls of the predictor and the joiner."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.heads.base import FrameSynchronous, Groups, flattened
from asr_train.models.heads.transducer.greedy import advance_greedily
from asr_train.models.outputs import Encoded
from asr_train.search.banning import without_tokens
from asr_train.search.beam import Choices, Path, TransducerBeam
from asr_train.search.hypothesis import Hypothesis, SearchOptions, Word
from asr_train.search.word_times import emitted_words
from asr_train.text.tokenizers import Tokenizer


class Transducer(FrameSynchronous):
    """A head with a predictor and a joiner. Each path of a beam carries its predictor's output and state."""

    blank: int
    classes: int
    context = 1  # how many of the last tokens the predictor is given
    most_tokens_a_frame = 1
    durations: Sequence[int] = ()  # in frames, if the joiner predicts them after its classes

    @abstractmethod
    def sums(self, encoded: Encoded, batch: Batch, transcripts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """[rows] of negative log-likelihoods for each term. The joiner's own is named `transducer`."""

    def project(self, states: Tensor) -> Tensor:
        """The encoder's states as the joiner takes them."""
        return states

    @abstractmethod
    def predict_step(self, contexts: Tensor, states: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
        """The predictor's [paths, width] of outputs and its states, after [paths, context] of last tokens.

        `states` has each path's state before its last token, which is None at the start.
        """

    @abstractmethod
    def join(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """The logits of the classes, and after them those of any durations."""

    def new_beam(self, options: SearchOptions, length: float = math.inf) -> TransducerBeam:
        return TransducerBeam(self.blank, options, self.context, self.most_tokens_a_frame, length)

    def advance(self, beams: Sequence[TransducerBeam], encoded: Encoded) -> None:
        """At each step, one call of the predictor and one of the joiner serve all paths that are due, in all rows."""
        encoder_out = self.project(encoded.states).flatten(0, 1)
        offsets = {}  # for each beam, from its frames to places in `encoder_out`
        for row, (beam, length) in enumerate(zip(beams, encoded.lengths.tolist(), strict=True)):
            offsets[beam] = row * encoded.states.shape[1] - beam.frames
            beam.frames += length

        def joined(paths: Sequence[Path], places: np.ndarray) -> Tensor:
            index = torch.from_numpy(places).flatten().to(encoder_out.device, non_blocking=True)
            frames = encoder_out.index_select(0, index).unflatten(0, places.shape)
            return self.join(frames, self._predictor_outputs(paths, encoder_out.device)[:, None])

        if beams[0].is_greedy:
            advance_greedily(beams, np.array(list(offsets.values())), joined, self.durations)
            return
        active = [beam for beam in beams if beam.frame < beam.frames]
        while active:
            paths = []
            places = []
            for beam in active:
                due = beam.due()
                paths += due
                places += [offsets[beam] + beam.frame] * len(due)
            logits = joined(paths, np.array(places)[:, None])[:, 0].float()
            classes, durations = self._choices(logits, active[0])
            for beam in active:
                beam.step(classes, durations)
            active = [beam for beam in active if beam.frame < beam.frames]

    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        """The sums over all alignments; a pruned transducer counts only the paths within its band."""
        owners, transcripts = flattened(candidates)
        repeated = Encoded(batch.repeated(encoded.states, owners), encoded.lengths[owners])
        totals = iter((-self.sums(repeated, batch, transcripts)["transducer"]).tolist())
        return [list(islice(totals, len(group))) for group in candidates]

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        clips = zip(best, self.clocks(encoded, batch), strict=True)
        return [emitted_words(hypothesis.emissions, tokenizer, clock) for hypothesis, clock in clips]

    def _predictor_outputs(self, paths: Sequence[Path], device: torch.device) -> Tensor:
        """[paths, width]. The predictor runs only for the paths that have just written a token."""
        behind = [path for path in paths if path.predictor_out is None]
        if behind:
            contexts = torch.tensor([path.context for path in behind]).to(device, non_blocking=True)
            outputs, states = self.predict_step(contexts, [path.predictor_state for path in behind])
            for path, output, state in zip(behind, outputs.unbind(), states, strict=True):
                path.predictor_out = output
                path.predictor_state = state
        return torch.stack([path.predictor_out for path in paths if path.predictor_out is not None])

    def _choices(self, logits: Tensor, beam: TransducerBeam) -> tuple[Iterator[Choices], Iterator[Choices]]:
        """For each row of the joiner's logits, the classes and the durations that are worth trying."""
        classes = beam.choices(without_tokens(logits[:, : self.classes].log_softmax(1), beam.banned, self.blank))
        if not self.durations:
            return classes, repeat([(0.0, 0)])
        durations = []
        for scores in logits[:, self.classes :].log_softmax(1).tolist():
            ranked = sorted(zip(scores, self.durations, strict=True), key=lambda choice: -choice[0])
            durations.append(ranked[: beam.durations_to_try])
        return classes, iter(durations)
