"""What the step asks of an objective, and the loss terms that can go beside any objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Term
from asr_train.scoring.error_rates import Pair

# All ranks must enter it together. Inside, each may run the model any number of times, without gradients.
Evaluating = Callable[[], AbstractContextManager[Forward]]


class Objective(ABC):
    training_mode = True  # false keeps the model in evaluation mode: no dropout, LayerDrop or SpecAugment
    repeats = 1  # how many steps in a row get the same clips
    takes_windows = False  # whether clips may come joined and timed, which only the model's own losses understand

    def micro_batches(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """A step's micro-batches on this rank, with any that the objective adds. All ranks must get equally many."""
        return batches

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[Any]:
        """Does the work that needs no gradient, for each of a step's micro-batches, before any loss."""
        return [None] * len(batches)

    @abstractmethod
    def counts(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Tensor]:
        """Each term's denominator, by row. The step uses only the terms that are counted here."""

    @abstractmethod
    def losses(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Term]: ...

    def judge(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """The figures to add to the row of a validation that gave these transcripts."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What this rank must remember for the next step, as JSON. The ranks' entries are saved as one mapping."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


class Supervised(Objective):
    """Training on transcripts, with the model's own loss."""

    takes_windows = True

    def counts(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Tensor]:
        return model.counts(batch)

    def losses(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Term]:
        return model.losses(batch)


class LossTerm(ABC):
    """A part of the loss that `WithTerm` puts beside an objective. Its methods mean what the objective's do."""

    takes_windows = False

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[Any]:
        return [None] * len(batches)

    @abstractmethod
    def counts(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def losses(self, model: Recogniser, batch: Batch, prepared: Any, earlier: Mapping[str, Term]) -> dict[str, Term]:
        """The terms to add or replace. `earlier` has the objective's, so that its forward pass need not be repeated."""


class WithTerm(Objective):
    """An objective with one more loss term. Wrapping it again adds another."""

    def __init__(self, objective: Objective, term: LossTerm) -> None:
        self.objective = objective
        self.term = term
        self.training_mode = objective.training_mode
        self.repeats = objective.repeats
        self.takes_windows = objective.takes_windows and term.takes_windows

    def micro_batches(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return self.objective.micro_batches(batches)

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[tuple[Any, Any]]:
        for_objective = self.objective.prepare(evaluating, batches)
        for_term = self.term.prepare(evaluating, batches)
        return list(zip(for_objective, for_term, strict=True))

    def counts(self, model: Recogniser, batch: Batch, prepared: tuple[Any, Any]) -> dict[str, Tensor]:
        for_objective, for_term = prepared
        return self.objective.counts(model, batch, for_objective) | self.term.counts(model, batch, for_term)

    def losses(self, model: Recogniser, batch: Batch, prepared: tuple[Any, Any]) -> dict[str, Term]:
        for_objective, for_term = prepared
        batch = replace(batch, needs_predictions=True)
        terms = self.objective.losses(model, batch, for_objective)
        return terms | self.term.losses(model, batch, for_term, terms)

    def judge(self, pairs: Sequence[Pair]) -> dict[str, float]:
        return self.objective.judge(pairs)

    def state_dict(self) -> dict[str, Any]:
        return self.objective.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state)
