"""Loss and error rates on the validation sets, with each utterance counted once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus, warn_of
from asr_train.data.formats.transcripts import paired
from asr_train.data.index.table import Index
from asr_train.data.loading.evaluation import Batching
from asr_train.data.sampling.partition import batches_by_cost
from asr_train.data.targets import TextEncoder
from asr_train.engine.base import Engine
from asr_train.engine.memory import decoding_room
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Encoded
from asr_train.objectives.contract import Objective
from asr_train.scoring.error_rates import Pair, align, confusions, totals, worst
from asr_train.scoring.results import main_rate
from asr_train.scoring.verdict import KeptChange, Scored
from asr_train.storage.files import finite
from asr_train.text.style import Style
from asr_train.training.step import Losses, by_corpus
from asr_train.training.stopping import StopRequest

_MOST_SHOWN = 12  # utterances in the report
_MOST_UNITS = 300  # words or characters of each


class ScoredSet(NamedTuple):
    title: str
    row: dict[str, Any]  # for metrics.jsonl
    pairs: list[Pair]
    diagnosis: dict[str, Any]  # for the report
    corpus: Corpus


class Validation(NamedTuple):
    sets: list[ScoredSet]
    ranking: ScoredSet  # the one among them that ranks checkpoints

    @property
    def ranking_place(self) -> int:
        return next(place for place, each in enumerate(self.sets) if each is self.ranking)

    @property
    def kept(self) -> list[ScoredSet]:
        """The sets of data.keep."""
        return [each for each in self.sets if each.corpus.is_kept]


@dataclass
class ValidationHistory:
    """The validations that the end of a run needs again.

    That of the starting weights is a state of the checkpoints. Any other can be made again from its checkpoint.
    """

    decoding: dict[str, Any]  # the run's present settings
    start: dict[str, Any] = field(default_factory=dict)
    by_step: dict[int, Validation] = field(default_factory=dict)  # the best and the latest

    def note_start(self, validation: Validation) -> None:
        hypotheses = [pair.hypothesis for pair in validation.ranking.pairs]
        self.start = {"rows": [each.row for each in validation.sets], "heard": hypotheses, "decoding": self.decoding}
        self.start["kept"] = [[pair.hypothesis for pair in each.pairs] for each in validation.kept]

    def note(self, step: int, validation: Validation, ranked_steps: list[int]) -> None:
        self.by_step = {best: self.by_step[best] for best in ranked_steps[:1] if best in self.by_step}
        self.by_step[step] = validation

    def scored_at_the_start(self, later: Validation) -> Scored:
        """The start's validation on the set that ranks, given a later one."""
        ranking = later.ranking
        pairs = _with_hypotheses(ranking.pairs, self.start["heard"])
        stored = self.start["rows"][later.ranking_place]
        return Scored(stored | totals(pairs) | {"main_rate": ranking.row["main_rate"]}, pairs)

    def changes_on_kept_sets(self, later: Validation) -> list[KeptChange]:
        """What has become of each set of data.keep since the start."""
        changes = []
        for each, hypotheses in zip(later.kept, self.start.get("kept", ()), strict=True):
            before = _with_hypotheses(each.pairs, hypotheses)
            rate = each.row["main_rate"]
            changes.append(KeptChange.of(each.row["set"], before, each.pairs, rate, each.corpus.is_model_labelled))
        return changes

    def state_dict(self) -> dict[str, Any]:
        return finite(self.start)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start = state


def _with_hypotheses(pairs: Sequence[Pair], hypotheses: Sequence[str | None]) -> list[Pair]:
    return [pair._replace(hypothesis=text) for pair, text in zip(pairs, hypotheses, strict=True)]


@dataclass(frozen=True)
class Validator:
    engine: Engine
    objective: Objective
    corpora: Sequence[Corpus]
    given: Mapping[str, Index]  # by the corpus's name: its labels as they were given, which the error rates are of
    text_encoder: TextEncoder
    transcriber: Transcriber | None
    batching: Batching
    ranking_set: str | None = None  # by default the first
    metric: str = "auto"

    def run(self, interrupted: Callable[[], bool], stop: StopRequest) -> Validation | None:
        """Validates on every set. The result is None if `interrupted`, which all ranks call after each batch, says so.

        An error goes to `stop`, and so interrupts the validation.
        """
        sets = []
        with self.engine.evaluating() as forward:
            for corpus in self.corpora:
                found = self._transcribe(corpus, forward, interrupted, stop)
                if found is None:
                    return None
                with stop.deferring_errors():
                    sets.append(self._score(corpus, *found))
                if interrupted():
                    return None
        ranking = next(each for each in sets if self.ranking_set in (None, each.row["set"]))
        return Validation(sets, ranking)

    def _transcribe(
        self, corpus: Corpus, forward: Forward, interrupted: Callable[[], bool], stop: StopRequest
    ) -> tuple[dict[int, str], Losses | None] | None:
        """All ranks' transcripts by row, and their loss."""
        assert self.transcriber is not None
        ranks = self.engine.ranks
        transcripts: dict[int, str] = {}
        losses: list[Losses] = []

        def add_losses(model: Recogniser, encoded: Encoded, batch: Batch) -> None:
            for own_encoded, own_batch in _micro_batches(encoded, batch, self.batching.seconds):
                if any(row.weight for row in own_batch.rows):
                    losses.append(_batch_losses(model, own_encoded, own_batch))

        batching = self.batching._replace(room=min(ranks.gather(decoding_room(ranks.device))))
        batches = transcribe_corpus(
            corpus, self.transcriber, forward, batching, text_encoder=self.text_encoder, observer=add_losses
        )
        with closing(batches):
            while True:
                batch = None
                with stop.deferring_errors():
                    batch = next(batches, None)
                if interrupted():
                    return None
                if batch is None:
                    break
                warn_of(f"{corpus.name} (validation)", batch.unreadable, "not scored for ")
                transcripts |= {row: each.text for row, each in batch.transcripts.items()}
        total = _total([each for each in ranks.gather(_total(losses)) if each])
        return {row: text for part in ranks.gather(transcripts) for row, text in part.items()}, total

    def _score(self, corpus: Corpus, transcripts: dict[int, str], total: Losses | None) -> ScoredSet:
        references = {row: self.given[corpus.name][row] for row in corpus.rows.tolist()}
        pairs = paired(references, transcripts, self.text_encoder.normaliser)
        audio = [each.audio for each in references.values()]
        shown = [
            {"id": pairs[place].id, "alignment": align(pairs[place])[:_MOST_UNITS], "audio": audio[place]}
            for place in worst(pairs, _MOST_SHOWN)
        ]
        diagnosis = {"confusions": confusions(pairs, 2 * _MOST_SHOWN), "worst": shown}
        loss: dict[str, Any] = total.as_row() if total else {"loss": None}
        row = {"set": corpus.name, "main_rate": main_rate(pairs, self.metric), **loss, **totals(pairs)}
        style = Style.of(pair.reference for pair in pairs)
        row["plain_references"] = style.case != "mixed" and not style.is_punctuated
        transcribed = [pair for pair in pairs if pair.hypothesis is not None]
        if transcribed:
            row |= self.objective.judge(transcribed)
        return ScoredSet(corpus.title, row, pairs, diagnosis, corpus)


def _micro_batches(encoded: Encoded, batch: Batch, seconds: float) -> Iterator[tuple[Encoded, Batch]]:
    """Parts that are no larger than in training. The logits of a loss take far more memory than a search does."""
    parts = batches_by_cost(batch.lengths.numpy(), seconds * SAMPLE_RATE)
    if len(parts) == 1:
        yield encoded, batch
        return
    for places in parts:
        yield encoded.select(places.tolist()), batch.select(places.tolist())


def _batch_losses(model: Recogniser, encoded: Encoded, batch: Batch) -> Losses:
    terms = model.losses_from(encoded, batch)
    counts = model.counts(batch)
    sums = by_corpus({name: term.sums for name, term in terms.items()}, batch, 1).cpu()
    denominators = by_corpus({name: counts[name] for name in terms}, batch, 1)
    return Losses(list(terms), sums, denominators, [term.coefficient for term in terms.values()])


def _total(parts: Sequence[Losses]) -> Losses | None:
    if not parts:
        return None
    sums = torch.stack([each.sums for each in parts])
    counts = torch.stack([each.counts for each in parts])
    return parts[0]._replace(sums=sums.sum(0), counts=counts.sum(0))
