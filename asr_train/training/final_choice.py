"""Chooses a run's model by validating the average of its best checkpoints, the best one, and the last."""

from functools import partial
from typing import NamedTuple

from torch import nn

from asr_train.checkpoint.averaging import best_whole_steps, mean, stored_weights
from asr_train.checkpoint.retention import ranked
from asr_train.engine.exchange import piece_of
from asr_train.scoring.ranking import is_about_as_good, ranking_score
from asr_train.training.loop import Trainer
from asr_train.training.validation import Validation


class Candidate(NamedTuple):
    steps: list[int]  # of the checkpoints that are averaged
    validation: Validation | None  # None in a run without validation data


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]  # under `average`, `best` and `last`

    @property
    def chosen(self) -> Candidate:
        return self.candidates[self.name]


def choose_final(trainer: Trainer) -> Choice | None:
    """None if the run is told to stop. All ranks must call it, after the last save: it changes the engine's weights."""
    scores = trainer.scores.by_step
    saving = trainer.saving
    last = trainer.progress.position.step

    def best_steps() -> list[int]:
        trainer.writer.prune(scores)  # which also keeps the newest, whatever its score
        return best_whole_steps(trainer.folder, scores, min(saving.avg_nbest_model, saving.keep_nbest_models))

    trainer.expect_average()
    averaged = trainer.engine.ranks.on_main(best_steps)
    if not trainer.validator.corpora:
        return Choice("last", {"last": Candidate(averaged, None)})
    steps = {"average": averaged, "best": ranked(averaged, scores)[:1] or averaged, "last": [last]}
    known: dict[tuple[int, ...], Validation] = {
        (step,): validation for step, validation in trainer.history.by_step.items()
    }
    for each in map(tuple, steps.values()):
        if each not in known:
            _load_mean(trainer, list(each))
            validation = trainer.validation()
            if validation is None:
                return None
            known[each] = validation
    candidates = {name: Candidate(each, known[tuple(each)]) for name, each in steps.items()}
    if saving.final != "auto":
        return Choice(saving.final, candidates)
    fresh = {name: ranking_score(known[tuple(each)].ranking.row, saving.metric) for name, each in steps.items()}
    return Choice(_winner(fresh, saving.metric), candidates)


def _winner(scores: dict[str, float | None], metric: str) -> str:
    """An average is the likelier to hold up on other speech, so it wins a near tie."""
    scored = {name: score for name, score in scores.items() if score is not None}
    if not scored or ("average" in scored and is_about_as_good(scored["average"], min(scored.values()), metric)):
        return "average"
    return min(scored, key=scored.__getitem__)


def _load_mean(trainer: Trainer, steps: list[int]) -> None:
    """Each rank reads only its own part of each weight."""
    engine = trainer.engine
    stored = stored_weights(trainer.folder, steps)
    trainer.expect_average()
    buffers = [name for name, weight in engine.weights.items() if not isinstance(weight, nn.Parameter)]
    for name in (*engine.trainable, *(each for each in buffers if each in stored[-1])):
        engine.part(name).copy_(mean(stored, name, partial(piece_of, span=engine.span(name))))
    engine.refresh(engine.trainable)
