"""Chooses a run's final model by validating candidates, each of which is a weighted sum of the run's weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from asr_train.checkpoint.averaging import WeightedSum, best_whole_steps
from asr_train.checkpoint.layout import ranked
from asr_train.checkpoint.start import StartingPoint
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus
from asr_train.engine.exchange import piece_of
from asr_train.scoring.verdict import Scored, beats, is_about_as_good, is_clearly_worse, ranking_score
from asr_train.training.loop import Trainer
from asr_train.training.validation import Validation, ValidationHistory

logger = logging.getLogger(__name__)

START = "start"
# The start's shares that are tried. The more of it a mix has, the less the model has forgotten.
START_SHARES = (0.3, 0.15)
# A model that learns from its own labels alone gains little more from a smaller share, and forgets more.
SELF_TAUGHT_SHARES = (0.6, 0.3)
_SHARE_FOR_KEPT_SPEECH = 0.5
_COLLAPSED = 40.0  # percent of the characters of the labels that it was trained on
_GAIN_TO_KEEP = 0.9  # of the trained weights' gain over the start
_LEAST_GAIN_TO_KEEP = 0.7  # which will do if the rest may be chance


class Candidate(NamedTuple):
    weights: WeightedSum
    validation: Validation | None  # None in a run without validation data

    @property
    def scored(self) -> Scored:
        assert self.validation
        return Scored(self.validation.ranking.row, self.validation.ranking.pairs)


class Choice(NamedTuple):
    name: str
    candidates: dict[str, Candidate]
    judged: str  # the candidate that the verdict is on: the chosen one, or the best that the start has beaten
    choices: int  # how many different models the validation set has chosen among

    @property
    def chosen(self) -> Candidate:
        return self.candidates[self.name]


class _Stopped(Exception):
    """The run was told to stop during a validation."""


class _Judge:
    """Validates sums of weights, each once: a checkpoint alone may have been validated in training."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.known = {_average(trainer, [step]).shares: each for step, each in trainer.history.by_step.items()}

    def __call__(self, weights: WeightedSum) -> Candidate:
        if weights.shares not in self.known:
            _load(self.trainer, weights)
            validation = self.trainer.validation()
            if validation is None:
                raise _Stopped
            self.known[weights.shares] = validation
        return Candidate(weights, self.known[weights.shares])

    @property
    def choices(self) -> int:
        """The number of trained models that the run has validated, which does not depend on interruptions."""
        sums = [shares for shares in self.known if len(shares) > 1]
        return len(self.trainer.scores.by_step) + len(sums)


def choose_final(
    trainer: Trainer, start: StartingPoint, probe: Sequence[Corpus], shares: Sequence[float]
) -> Choice | None:
    """Validates the candidates and chooses one, or gives None if the run is told to stop.

    All ranks must call it, after the last save: it changes the engine's weights. `probe` has clips with a teacher's
    labels, which show a collapse where there is nothing to validate on.
    """
    sums = candidate_weights(trainer)
    judge = _Judge(trainer)
    try:
        if not trainer.validator.corpora:
            return _unless_collapsed(trainer, start, _without_validation(trainer, start, sums["average"]), probe)
        candidates = {name: judge(weights) for name, weights in sums.items()}
        asked_for = trainer.saving.final
        if asked_for != "auto":
            return Choice(asked_for, candidates, asked_for, 1 if asked_for == "last" else judge.choices)
        start_alone = None
        if trainer.history.start:
            start_alone = _start_alone(trainer, start)
        if start_alone:
            return _against_the_start(judge, start_alone, candidates, shares)
        if trainer.saving.start_share not in (0, "auto"):
            logger.warning("checkpoint.start_share has no effect, since the start was not validated.")
        trained = _winner(candidates, trainer.saving.metric)
        return Choice(trained, candidates, trained, judge.choices)
    except _Stopped:
        return None


def _without_validation(trainer: Trainer, start: StartingPoint, weights: WeightedSum) -> Choice:
    share = trainer.saving.start_share
    if trainer.saving.final == "auto" and share and share != "auto":
        start_alone = _start_alone(trainer, start)
        if start_alone:
            weights = weights.mixed_with(start_alone, share)
    return Choice("last", {"last": Candidate(weights, None)}, "last", 1)


def _unless_collapsed(trainer: Trainer, start: StartingPoint, choice: Choice, probe: Sequence[Corpus]) -> Choice:
    """The start takes the place of a model that has lost its teacher's words, such as one that writes nothing."""
    if not probe or trainer.saving.final != "auto" or start.setting is None:
        return choice
    validator = replace(trainer.validator, corpora=probe, given={corpus.name: corpus.index for corpus in probe})

    def distance(weights: WeightedSum) -> float:
        _load(trainer, weights)
        validation = trainer.validation(validator)
        if validation is None:
            raise _Stopped
        return float(validation.ranking.row["plain_cer"] or 0.0)

    trained = distance(choice.chosen.weights)
    start_alone = _start_alone(trainer, start) if trained > _COLLAPSED else None
    if start_alone is None or distance(start_alone) >= trained:
        return choice
    logger.warning(
        "The model has collapsed: its transcripts differ from its own labels in %.0f%% of their characters. So final/ "
        "holds the starting weights. Try a lower optim.lr, or a stronger labelling.teacher.",
        trained,
    )
    return Choice(START, {START: Candidate(start_alone, None)}, START, 1)


def _against_the_start(
    judge: _Judge, start: WeightedSum, candidates: dict[str, Candidate], shares: Sequence[float] = START_SHARES
) -> Choice:
    """Chooses among the best trained weights, a mix of those with the start, and the start itself."""
    history = judge.trainer.history
    metric = judge.trainer.saving.metric
    if history.start["decoding"] != history.decoding:  # the settings were changed on a resume
        validation = judge(start).validation
        assert validation
        history.note_start(validation)
    assert candidates["last"].validation
    before = history.scored_at_the_start(candidates["last"].validation)

    # Checkpoints are ranked by another score, so the first of all may lose to the start where another wins.
    gaining = {name: each for name, each in candidates.items() if beats(each.scored, before, metric)}
    trained = _winner(gaining or candidates, metric)
    best = candidates[trained]
    asked_for = judge.trainer.saving.start_share
    options = []  # what beats the start, from the most of the start to the least
    for share in shares if asked_for == "auto" else filter(None, [asked_for]):
        name = _name_of_mix(share)
        mix = judge(best.weights.mixed_with(start, share))
        candidates = candidates | {name: mix}
        if beats(mix.scored, before, metric):
            options.append(name)
            if asked_for != "auto" or _keeps_the_gain(mix.scored, best.scored, before, metric):
                break
        elif not gaining:  # less of the start will not help either
            break
    else:
        if gaining:
            options.append(trained)
    if not options:
        return Choice(START, candidates | {START: judge(start)}, trained, judge.choices)

    # A gain is given up as far as data.keep needs that, but not all of it.
    may_give_up = asked_for == "auto" and max(shares) < _SHARE_FOR_KEPT_SPEECH
    if may_give_up and all(_has_forgotten(candidates[name], history) for name in options):
        name = _name_of_mix(_SHARE_FOR_KEPT_SPEECH)
        candidates = candidates | {name: judge(best.weights.mixed_with(start, _SHARE_FOR_KEPT_SPEECH))}
        if beats(candidates[name].scored, before, metric):
            options.insert(0, name)
    chosen = next((name for name in reversed(options) if not _has_forgotten(candidates[name], history)), options[0])
    return Choice(chosen, candidates, chosen, judge.choices)


def _name_of_mix(share: float) -> str:
    return f"mix_{100 * share:.0f}"


def _has_forgotten(candidate: Candidate, history: ValidationHistory) -> bool:
    assert candidate.validation
    return any(change.is_loss for change in history.changes_on_kept_sets(candidate.validation))


def _start_alone(trainer: Trainer, start: StartingPoint) -> WeightedSum | None:
    """The starting weights. A run that did not record them may go on without their source, and then gets None."""
    trainer.expect_average()
    is_recorded = bool(start.fingerprint)
    try:
        weights = start.weights()
    except UserError as error:
        if is_recorded:
            raise
        logger.warning("The start is no candidate for final/. %s", error)
        weights = None
    if trainer.engine.ranks.any(weights is None):
        return None
    assert weights is not None
    return WeightedSum.of_the_start(weights)


def _keeps_the_gain(mix: Scored, trained: Scored, start: Scored, metric: str) -> bool:
    """Whether a mix has nearly all that training has gained. A gain that is not in the errors shows in the loss."""
    if not beats(trained, start, metric):
        return True
    if metric == "loss" or trained.error_rate >= start.error_rate:
        return start.loss - mix.loss >= _LEAST_GAIN_TO_KEEP * (start.loss - trained.loss)
    kept = (start.error_rate - mix.error_rate) / (start.error_rate - trained.error_rate)
    return kept >= _GAIN_TO_KEEP or (kept >= _LEAST_GAIN_TO_KEEP and not is_clearly_worse(mix, trained))


def candidate_weights(trainer: Trainer) -> dict[str, WeightedSum]:
    """The trained weights that may become final/, by name. Without scores, each is the newest checkpoint."""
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


def _winner(candidates: dict[str, Candidate], metric: str) -> str:
    """The name of the best candidate. An average is the likelier to hold up on other speech, so it wins a near tie."""
    scores = {name: ranking_score(each.scored.row, metric) for name, each in candidates.items()}
    scored = {name: score for name, score in scores.items() if score is not None}
    winner = min(scored, key=scored.__getitem__, default=next(iter(candidates)))
    if "average" in scored and is_about_as_good(scored["average"], scored[winner], metric):
        winner = "average"
    if winner == "average" and len(candidates[winner].weights.steps) == 1:
        return "best"
    return winner


def _load(trainer: Trainer, weights: WeightedSum) -> None:
    """Gives the engine these weights. Each rank reads only its own part of each."""
    engine = trainer.engine
    trainer.expect_average()
    buffers = [name for name, each in engine.weights.items() if not isinstance(each, nn.Parameter) and name in weights]
    for name in [*engine.trainable, *buffers]:
        engine.part(name).copy_(weights.value(name, partial(piece_of, span=engine.span(name))))
    engine.refresh(engine.trainable)
