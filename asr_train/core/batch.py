"""The batch of clips that a model is given."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.core.windows import WindowTranscript

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """One clip of a batch. Rows stay on the host, so reading them never waits for a device."""

    utterance: Utterance
    samples: int
    tokens: Sequence[int] = ()  # without special tokens, which each model adds itself
    weight: float = 1.0  # 0 for a row that is computed but must not count in the loss
    seed: int = 0  # for augmentation; it is the same whichever batch the row is in
    corpus: int = 0  # which of the training corpora it is from
    place: int = 0  # its position in that corpus's index
    window: WindowTranscript | None = None

    @property
    def ids(self) -> Sequence[str]:
        if self.window:
            return self.window.ids
        return [self.utterance.id]

    @property
    def corpus_samples(self) -> int:
        """Its length without the audio that only fills a window."""
        if self.window:
            return self.window.samples
        return self.samples


FILLER = Row(Utterance("", AudioRef("")), samples=SAMPLE_RATE // 4, weight=0.0)

# Makes what a model computes from, such as features, out of one clip's final samples and its row. It must be
# picklable, and must not depend on trained weights or on whether the model is training: it runs steps ahead.
Featuriser = Callable[[np.ndarray, Row], Any]


@dataclass(frozen=True)
class Inputs:
    """A featuriser's results for the rows of a batch. They stay on the host."""

    values: tuple[Any, ...]  # one for each row
    rows: tuple[Row, ...]
    featuriser: Featuriser | None  # None on the way from a worker, since a copy of it would equal no model's

    def are_for(self, featuriser: Featuriser, rows: Sequence[Row]) -> bool:
        """Whether this featuriser made them, from these very rows."""
        return featuriser == self.featuriser and list(map(id, rows)) == list(map(id, self.rows))

    def select(self, places: Sequence[int]) -> "Inputs":
        values = tuple(self.values[place] for place in places)
        rows = tuple(self.rows[place] for place in places)
        return Inputs(values, rows, self.featuriser)

    def __reduce__(self) -> tuple[Any, ...]:
        # Between processes, torch would share each tensor through a file descriptor, and a step has thousands.
        return _unpickled_inputs, (pickle.dumps(self.values), self.rows)


def _unpickled_inputs(values: bytes, rows: tuple[Row, ...]) -> Inputs:
    return Inputs(pickle.loads(values), rows, None)


@dataclass(frozen=True)
class Batch:
    waveforms: Tensor  # [rows, samples]: float32 in [-1, 1] at 16 kHz, padded with zeros
    rows: tuple[Row, ...]
    seed: int = 0  # for dropout
    step: int = 0
    views: int = 1  # above 1, the same clips come this many times in a row, each time to be augmented differently
    most_rows: int = 0  # in any rank's micro-batch that is computed at the same time as this one
    needs_predictions: bool = False  # whether the terms must keep their logits, which a decoder would otherwise spare
    inputs: Inputs | None = None  # made by the loader; a model reads them through `inputs_for`

    @staticmethod
    def of(
        waveforms: Sequence[Tensor], rows: Sequence[Row], seed: int = 0, step: int = 0, most_rows: int = 0
    ) -> "Batch":
        """A batch of these clips. Without any it is a filler: one silent row of weight 0.

        A filler lets a rank that has no work make the same calls as the others.
        """
        if not rows:
            waveforms = [torch.zeros(FILLER.samples)]
            rows = [FILLER]
        return Batch(pad_sequence(list(waveforms), batch_first=True), tuple(rows), seed, step, most_rows=most_rows)

    @property
    def lengths(self) -> Tensor:
        """[rows]: samples in each row, on the host."""
        return torch.tensor([row.samples for row in self.rows])

    @property
    def token_lengths(self) -> Tensor:
        """[rows]: tokens in each row, on the host."""
        return torch.tensor([len(row.tokens) for row in self.rows])

    @property
    def ids(self) -> list[str]:
        return [key for row in self.rows if row != FILLER for key in row.ids]

    def inputs_for(self, featuriser: Callable[[np.ndarray, Row], T]) -> Sequence[T]:
        """The featuriser's result for each row, which the caller must not change in place.

        They are made now, unless the loader has made them with an equal featuriser.
        """
        if self.inputs and self.inputs.are_for(featuriser, self.rows):
            return self.inputs.values
        waveforms = self.waveforms.cpu().numpy()
        threads = torch.get_num_threads()
        # A worker has one thread, and more could round a sum differently.
        torch.set_num_threads(1)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return [featuriser(waveforms[place, : row.samples], row) for place, row in enumerate(self.rows)]
        finally:
            torch.set_num_threads(threads)

    def with_inputs(self, featuriser: Featuriser | None) -> "Batch":
        """A copy that keeps the featuriser's results, for a caller that will compute the batch more than once."""
        if featuriser is None:
            return self
        return replace(self, inputs=Inputs(tuple(self.inputs_for(featuriser)), self.rows, featuriser))

    def padded(self, sequences: Sequence[Sequence[int]], padding: int) -> Tensor:
        """[sequences, longest]: whole numbers on the batch's device."""
        longest = max(1, *map(len, sequences))
        rows = [list(sequence) + [padding] * (longest - len(sequence)) for sequence in sequences]
        return self.on_device(torch.tensor(rows))

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.waveforms.device, non_blocking=True)

    def to(self, device: torch.device) -> "Batch":
        return replace(self, waveforms=self.waveforms.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return replace(self, waveforms=self.waveforms.pin_memory())

    def select(self, places: Sequence[int]) -> "Batch":
        rows = tuple(self.rows[place] for place in places)
        waveforms = self.waveforms[list(places), : max(row.samples for row in rows)]
        seed = derive_seed(self.seed, *places)
        return replace(self, waveforms=waveforms, rows=rows, seed=seed, most_rows=0, inputs=self._inputs_at(places))

    def as_views(self, views: int) -> "Batch":
        if views == 1:
            return self
        waveforms = self.waveforms.repeat(views, 1)
        inputs = self._inputs_at(list(range(len(self.rows))) * views)
        return replace(self, waveforms=waveforms, rows=self.rows * views, views=views, inputs=inputs)

    def repeated(self, values: Tensor, owners: Sequence[int]) -> Tensor:
        """[rows, ...] -> [len(owners), ...]: for each entry of `owners`, the row with that number."""
        is_plain = list(owners) == list(range(len(values)))
        if is_plain:
            return values
        return values.index_select(0, self.on_device(torch.tensor(owners)))

    def halves(self) -> list["Batch"]:
        count = len(self.rows)
        if count == 1:
            return [self]
        return [self.select(range(count // 2)), self.select(range(count // 2, count))]

    def _inputs_at(self, places: Sequence[int]) -> Inputs | None:
        if self.inputs is None or len(self.inputs.rows) != len(self.rows):
            return None
        return self.inputs.select(places)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[rows, size]: true within each row's length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
