"""What the loader is asked for, and what it delivers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import AudioRef, Problem


@dataclass(frozen=True)
class Topology:
    """How the work is divided, and which part is this process's."""

    rank: int = 0
    processes: int = 1
    accumulation: int = 1
    nodes: tuple[int, ...] = ()  # each rank's, counted from 0, if several nodes share the fetching of remote audio

    @property
    def micro_batches(self) -> int:
        """In a step, over all ranks."""
        return self.processes * self.accumulation


# Makes one clip from the samples of several, with None for each that could not be read. It gives the clip's final row
# and samples, or None if nothing is left. It must be picklable.
Join = Callable[[Sequence[np.ndarray | None]], tuple[Row, np.ndarray] | None]


class ClipRequest(NamedTuple):
    """One row of a batch, before its audio is read."""

    row: Row  # its `samples` are those after the change of speed
    speed: float = 1.0
    parts: "tuple[ClipRequest, ...]" = ()
    join: Join | None = None  # with it, the clip is made from its `parts` and is not read itself

    @property
    def pieces(self) -> "tuple[ClipRequest, ...]":
        """The clips that must be read for it."""
        if self.join:
            return self.parts
        return (self,)


@dataclass(frozen=True)
class MicroBatchSpec:
    clips: list[ClipRequest]
    seed: int = 0  # for dropout
    most_rows: int = 0  # as for `Batch`

    @property
    def pieces(self) -> list[ClipRequest]:
        return [piece for clip in self.clips for piece in clip.pieces]


@dataclass(frozen=True)
class StepRequest:
    """One rank's part of a step, before any audio is read."""

    micro_batches: list[MicroBatchSpec]
    step: int = 0
    ends_epoch: bool = False
    blocks: frozenset[int] = frozenset()  # the remote ones to fetch whole, as this node will read most of their clips

    @property
    def audio(self) -> list[AudioRef]:
        return [piece.row.utterance.audio for spec in self.micro_batches for piece in spec.pieces]


@dataclass(frozen=True)
class StepBatch:
    """One rank's part of a step, with its audio."""

    batches: list[Batch]
    skipped: list[Problem]  # the clips that could not be read
    step: int
    ends_epoch: bool

    @property
    def ids(self) -> list[str]:
        return [key for batch in self.batches for key in batch.ids]

    def pin_memory(self) -> "StepBatch":
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])
