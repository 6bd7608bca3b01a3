"""Supervised training that keeps what the model knew, by holding it to its starting outputs on babble.

The training data show only what must change. Babble that is made from them stands for all other speech: it has no
sentences of the domain, so the model learns to tell the two apart instead of changing for both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.babble import babble
from asr_train.checkpoint.start import StartingPoint
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.language import LanguageRule
from asr_train.models.outputs import Predictions, Term
from asr_train.objectives.builder import ObjectiveBuilder
from asr_train.objectives.config import SupervisedConfig
from asr_train.objectives.contract import Evaluating, Objective, Supervised
from asr_train.objectives.starting_weights import Reference, starting_reference
from asr_train.search.sampling import Sampling
from asr_train.text.languages import WIDELY_SPOKEN

_TERM = "anchor"
_SAMPLES_A_CLIP = 13 * SAMPLE_RATE  # of training audio, for each clip of babble
_LENGTHS = (1.5 * SAMPLE_RATE, 3.5 * SAMPLE_RATE)
_FOREIGN_SHARE = 0.4  # is played backwards, and passes for another language
# The likeliest transcripts of babble are a few stock phrases. Among all tokens, rounding would often change a sample.
_SAMPLING = Sampling(temperature=0.8, top_k=50)


@dataclass(frozen=True)
class _Babble(Batch):
    """A micro-batch of babble."""

    needs_predictions: bool = True


class _AtTheStart(NamedTuple):
    """What the starting model makes of a batch of babble."""

    rows: tuple[Row, ...]  # with what it hears as their tokens
    term: str  # whose predictions these are
    outputs: Predictions


class Anchored(Supervised):
    def __init__(self, model: Recogniser, start: Reference, weight: float, ranks: Ranks) -> None:
        self.model = model
        self.start = start
        self.weight = weight
        self.ranks = ranks

    def micro_batches(self, batches: Sequence[Batch]) -> list[Batch]:
        babbles = [_babble_of(batch, self.model.languages) for batch in batches]
        if self.model.repeated_blocks():  # it may call them once for each row, and all ranks must do so equally often
            most_rows = max(self.ranks.gather(max(len(each.rows) for each in babbles)))
            babbles = [replace(each, most_rows=most_rows) for each in babbles]
        return [*babbles, *batches]

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[_AtTheStart | None]:
        with evaluating() as forward:
            as_started = self.start(forward)
            return [as_started(_listen, batch) if isinstance(batch, _Babble) else None for batch in batches]

    def counts(self, model: Recogniser, batch: Batch, prepared: _AtTheStart | None) -> dict[str, Tensor]:
        own = model.counts(batch)
        nothing = torch.zeros(len(batch.rows))
        if prepared is None:
            return own | {_TERM: nothing}
        return dict.fromkeys(own, nothing) | {_TERM: prepared.outputs.lengths}

    def losses(self, model: Recogniser, batch: Batch, prepared: _AtTheStart | None) -> dict[str, Term]:
        if prepared is None:
            return model.losses(batch) | {_TERM: Term(batch.waveforms.new_zeros(len(batch.rows)), self.weight)}
        batch = replace(batch, rows=prepared.rows)
        own = model.losses_from(model.encode_batch(batch), batch)
        predictions = own[prepared.term].predictions
        assert predictions
        divergences = prepared.outputs.real_sums(prepared.outputs.divergences(predictions), batch)
        # They teach nothing here, but every engine waits for a gradient of each weight.
        idle = {name: Term(0 * term.sums, term.coefficient) for name, term in own.items()}
        return idle | {_TERM: Term(divergences, self.weight)}


class SupervisedBuilder(ObjectiveBuilder):
    config: SupervisedConfig

    def build(self, model: Recogniser, start: StartingPoint, corpora: list[Corpus]) -> Objective:
        weight = self.config.anchor_weight
        assert weight != "auto"
        if not weight:
            return Supervised()
        if start.setting is None:
            raise UserError("objective.anchor_weight holds a model to its start, which is random here. Remove it.")
        try:
            reference = starting_reference(model, start.weights(), self.run)
        except UserError as error:
            raise UserError(f"objective.anchor_weight holds the model to its start. {error}") from error
        return Anchored(model, reference, weight, self.run.ranks)


def _babble_of(batch: Batch, languages: LanguageRule | None) -> Batch:
    """Each clip of it depends on one row alone, so a step has the same babble however it is divided."""
    rows = []
    waveforms = []
    for row, samples in zip(batch.rows, batch.waveforms.numpy(), strict=True):
        for made, waveform in _clips_from(row, samples[: row.samples], languages):
            rows.append(made)
            waveforms.append(torch.from_numpy(waveform))
    plain = Batch.of(waveforms, rows)
    return _Babble(plain.waveforms, plain.rows, derive_seed(batch.seed, _TERM), batch.step)


def _clips_from(row: Row, samples: np.ndarray, languages: LanguageRule | None) -> Iterator[tuple[Row, np.ndarray]]:
    if not row.weight:
        return
    (rounding,) = uniforms(derive_seed(row.seed, _TERM), 1)
    for number in range(int(row.samples / _SAMPLES_A_CLIP + rounding)):
        seed = derive_seed(row.seed, _TERM, number)
        for_length, for_foreign, for_language = uniforms(seed, 3).tolist()
        is_foreign = for_foreign < _FOREIGN_SHARE
        waveform = babble(samples, int(np.interp(for_length, (0, 1), _LENGTHS)), is_foreign, seed)
        utterance = row.utterance
        if languages and languages.detects and (is_foreign or not _is_known_well(utterance.language, languages)):
            utterance = utterance._replace(language=_other_language(utterance.language, for_language, languages))
        yield Row(utterance, len(waveform), seed=seed, corpus=row.corpus), waveform


def _is_known_well(language: str | None, languages: LanguageRule) -> bool:
    """If it is not, the start's outputs in it are what training must change."""
    return languages.is_detected_already(languages.choose(language) or "")


def _other_language(own: str | None, draw: float, languages: LanguageRule) -> str | None:
    """One of the widely spoken languages that the model knows. The first few come the most often."""
    known = [each for each in WIDELY_SPOKEN if languages.known(each) not in (None, languages.choose(own))]
    if not known:
        return own
    return known[int(draw**2 * len(known))]


def _listen(model: Recogniser, batch: Batch) -> _AtTheStart:
    model.training = True  # for the same SpecAugment as the trained model has; its layers still have no dropout
    encoded = model.encode_batch(batch)
    model.training = False
    head = next(iter(model.named_heads().values()))
    policy = head.as_policy()
    if isinstance(head, Autoregressive) and policy:
        seeds = np.array([[row.seed] for row in batch.rows], np.uint64)
        heard = [policy.tokens(actions) for (actions,) in policy.sample(encoded, batch, _SAMPLING, seeds)]
        rows = [replace(row, tokens=tokens) for row, tokens in zip(batch.rows, heard, strict=True)]
        batch = replace(batch, rows=tuple(rows))
    for name, term in model.losses_from(encoded, batch).items():
        if term.predictions:
            return _AtTheStart(batch.rows, name, term.predictions)
    raise UserError(
        "objective.anchor_weight compares the predictions of a decoder or of CTC, and this model has neither. "
        "Remove it."
    )
