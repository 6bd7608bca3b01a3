"""The optimizer step: the same for every engine and objective."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.engine.base import Engine
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.objectives.contract import Objective


class Losses(NamedTuple):
    """The loss terms of a step or a validation set. The counts are over all ranks; the sums are too after `over`."""

    names: list[str]
    sums: Tensor  # [terms, corpora]
    counts: Tensor  # [terms, corpora]
    coefficients: list[float | None]

    def over(self, ranks: Ranks) -> "Losses":
        """Sums over all ranks, which must all call it. It waits for the device, so it is only for logging."""
        return self._replace(sums=ranks.sum(self.sums.clone()).cpu())

    def means(self, corpus: int | slice = slice(None)) -> list[float]:
        sums = self.sums[:, corpus].reshape(len(self.names), -1).sum(1)
        counts = self.counts[:, corpus].reshape(len(self.names), -1).sum(1)
        return (sums / counts.where(counts > 0, 1)).tolist()

    def total(self, corpus: int | slice = slice(None)) -> float:
        terms = zip(self.coefficients, self.means(corpus), strict=True)
        return sum(weight * mean for weight, mean in terms if weight is not None)

    def measures(self) -> dict[str, float]:
        terms = zip(self.names, self.coefficients, self.means(), strict=True)
        return {name: mean for name, weight, mean in terms if weight is None}

    def as_row(self) -> dict[str, float]:
        measures = self.measures()
        parts = {
            f"loss_{name}": mean for name, mean in zip(self.names, self.means(), strict=True) if name not in measures
        }
        row = {"loss": self.total()}
        if len(parts) > 1:
            row |= parts
        return row | measures


class PreparedStep(NamedTuple):
    batches: Sequence[Batch]  # this rank's micro-batches
    prepared: list[Any]  # what the objective has made for each of them
    names: list[str]  # of the terms
    counts: Tensor  # [terms, corpora], over all ranks
    tallies: list[int]  # over all ranks


def prepare_step(
    engine: Engine, objective: Objective, batches: Sequence[Batch], corpora: int = 1, tallies: Sequence[int] = ()
) -> PreparedStep:
    """Does all that comes before the first gradient. `tallies` are summed in the same collective as the counts."""
    batches = objective.micro_batches(batches)
    prepared = objective.prepare(engine.evaluating, batches)
    counted = [objective.counts(engine.model, *pair) for pair in zip(batches, prepared, strict=True)]
    own = torch.stack([by_corpus(*pair, corpora) for pair in zip(counted, batches, strict=True)]).sum(0)
    reduced = engine.ranks.sum(torch.cat([own.flatten(), own.new_tensor(tallies)]))
    counts, summed = reduced.split([own.numel(), len(tallies)])
    return PreparedStep(batches, prepared, list(counted[0]), counts.view_as(own), summed.long().tolist())


def accumulate(engine: Engine, objective: Objective, step: PreparedStep) -> Losses:
    """Leaves in the engine the gradient of the step's loss, however its utterances are split."""
    batches, prepared, names, counts, _ = step
    corpora = counts.shape[1]
    denominators = dict(zip(names, (count or 1.0 for count in counts.sum(1).tolist()), strict=True))
    parts = []
    for place, batch in enumerate(batches):
        _seed_dropout(batch.seed, engine.ranks.device)
        with engine.accumulating(last=place == len(batches) - 1):
            share = partial(_share_of_loss, objective, prepared[place], denominators, corpora)
            loss, sums, coefficients = engine.forward(share, batch)
            engine.backward(loss)
        parts.append(sums)
    return Losses(names, torch.stack(parts).sum(0), counts, coefficients)


def _share_of_loss(
    objective: Objective, prepared: Any, denominators: dict[str, float], corpora: int, model: Recogniser, batch: Batch
) -> tuple[Tensor, Tensor, list[float | None]]:
    computed = objective.losses(model, batch, prepared)
    terms = [computed[name] for name in denominators]
    sums = by_corpus({name: computed[name].sums for name in denominators}, batch, corpora)
    shares = [
        term.coefficient * total / count
        for term, total, count in zip(terms, sums.sum(1), denominators.values(), strict=True)
        if term.coefficient is not None
    ]
    loss = torch.stack(shares).sum().float()
    return loss, sums.detach(), [term.coefficient for term in terms]


def by_corpus(values: dict[str, Tensor], batch: Batch, corpora: int) -> Tensor:
    """Sums the weighted rows of each corpus: [rows] for each term -> [terms, corpora]."""
    stacked = torch.stack([each.double() for each in values.values()])
    weights = torch.tensor([[row.weight * (row.corpus == corpus) for corpus in range(corpora)] for row in batch.rows])
    weights = weights.to(stacked.device, non_blocking=True)
    return (stacked[:, :, None] * weights).where(weights != 0, 0).sum(1)


def _seed_dropout(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
