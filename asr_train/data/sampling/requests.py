"""What the loader is asked for, and what it delivers."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from asr_train.core.batch import Batch, Row
from asr_train.core.problems import Problem
from asr_train.core.utterance import AudioRef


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


class Clip(NamedTuple):
    row: Row  # its `samples` are those after the change of speed
    speed: float = 1.0
    parts: "tuple[Clip, ...] | None" = None  # for a window: the clips that are played in a row
    tail: "Clip | None" = None  # and the one whose start fills the rest of it

    @property
    def pieces(self) -> "tuple[Clip, ...]":
        """What must be read for it."""
        if self.parts is None:
            return (self,)
        return (*self.parts, *filter(None, [self.tail]))


@dataclass(frozen=True)
class MicroBatchSpec:
    clips: list[Clip]
    seed: int = 0  # for dropout
    most_rows: int = 0  # as for `Batch`


@dataclass(frozen=True)
class StepRequest:
    """One rank's part of a step, before any audio is read."""

    micro_batches: list[MicroBatchSpec]
    skipped: list[Problem] = field(default_factory=list)  # clips of the plan that the model cannot take
    step: int = 0
    ends_epoch: bool = False
    blocks: frozenset[int] = frozenset()  # the remote ones to fetch whole, as this node will read most of their clips

    @property
    def audio(self) -> list[AudioRef]:
        return [
            piece.row.utterance.audio for spec in self.micro_batches for clip in spec.clips for piece in clip.pieces
        ]


@dataclass(frozen=True)
class StepBatch:
    """One rank's part of a step, with its audio."""

    batches: list[Batch]
    skipped: list[Problem]  # those of the request, and the clips that could not be read
    step: int
    ends_epoch: bool

    @property
    def ids(self) -> list[str]:
        return [key for batch in self.batches for key in batch.ids]

    def pin_memory(self) -> "StepBatch":
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])
