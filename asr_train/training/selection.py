"""Chooses a run's final model by validating candidates, each of which is a weighted sum of the run's weights."""

from functools import partial
from typing import NamedTuple

from torch import nn

from asr_train.checkpoint.averaging import WeightedSum, best_whole_steps
from asr_train.checkpoint.layout import ranked
from asr_train.engine.exchange import piece_of
from asr_train.scoring.verdict import is_about_as_good, ranking_score
from asr_train.training.loop import Trainer
from asr_train.training.validation import Validation


class Candidate(NamedTuple):
    weights: WeightedSum
    validation: Validation | None  # None in a run without validation data


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]

    @property
    def chosen(self) -> Candidate:
        return self.candidates[self.name]


def choose_final(trainer: Trainer) -> Choice | None:
    """Validates the candidates and chooses one, or gives None if the run is told to stop.

    All ranks must call it, after the last save: it changes the engine's weights.
    """
    sums = candidate_weights(trainer)
    if not trainer.validator.corpora:
        return Choice("last", {"last": Candidate(sums["average"], None)})
    # A checkpoint alone may have been validated in training, and two candidates may be the same.
    known = {_average(trainer, [step]).shares: each for step, each in trainer.history.by_step.items()}
    candidates = {}
    scores = {}
    for name, weights in sums.items():
        validation = known.get(weights.shares)
        if validation is None:
            _load(trainer, weights)
            validation = trainer.validation()
        if validation is None:
            return None
        known[weights.shares] = validation
        candidates[name] = Candidate(weights, validation)
        scores[name] = ranking_score(validation.ranking.row, trainer.saving.metric)
    if trainer.saving.final != "auto":
        return Choice(trainer.saving.final, candidates)
    return Choice(_winner(scores, trainer.saving.metric), candidates)


def candidate_weights(trainer: Trainer) -> dict[str, WeightedSum]:
    """The weights that may become final/, by name. Without scores, each is the newest checkpoint."""
    trainer.expect_average()
    averaged = trainer.engine.ranks.on_main(partial(_steps_to_average, trainer))
    best = ranked(averaged, trainer.scores.by_step)[:1] or averaged
    return {
        "average": _average(trainer, averaged),
        "best": _average(trainer, best),
        "last": _average(trainer, [trainer.progress.position.step]),
    }


def _steps_to_average(trainer: Trainer) -> list[int]:
    scores = trainer.scores.by_step
    trainer.writer.prune(scores)  # which also keeps the newest, whatever its score
    count = min(trainer.saving.avg_nbest_model, trainer.saving.keep_nbest_models)
    return best_whole_steps(trainer.folder, scores, count)


def _average(trainer: Trainer, steps: list[int]) -> WeightedSum:
    return WeightedSum.average_of(trainer.folder, steps)


def _winner(scores: dict[str, float | None], metric: str) -> str:
    """The name of the best candidate. An average is the likelier to hold up on other speech, so it wins a near tie."""
    scored = {name: score for name, score in scores.items() if score is not None}
    if not scored:
        return "average"
    best = min(scored, key=scored.__getitem__)
    if "average" in scored and is_about_as_good(scored["average"], scored[best], metric):
        return "average"
    return best


def _load(trainer: Trainer, weights: WeightedSum) -> None:
    """Gives the engine these weights. Each rank reads only its own part of each."""
    engine = trainer.engine
    trainer.expect_average()
    buffers = [name for name, each in engine.weights.items() if not isinstance(each, nn.Parameter) and name in weights]
    for name in [*engine.trainable, *buffers]:
        engine.part(name).copy_(weights.value(name, partial(piece_of, span=engine.span(name))))
    engine.refresh(engine.trainable)
