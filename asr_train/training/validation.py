"""Loss and error rates on the validation sets, with each utterance counted once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from asr_train.core.batch import Batch
from asr_train.data.corpus import Corpus, warn_of
from asr_train.data.loader import loading
from asr_train.data.sampler import Split, evaluation_requests
from asr_train.data.targets import TextEncoder
from asr_train.data.transcripts import paired
from asr_train.decoding.transcribe import Transcriber
from asr_train.engine.base import Engine
from asr_train.objectives.contract import Objective
from asr_train.scoring.diagnosis import confusions, worst
from asr_train.scoring.error_rates import align, totals
from asr_train.training.step import Losses, by_corpus

_MOST_SHOWN, _MOST_UNITS = 12, 300  # in the report


@dataclass(frozen=True)
class Validator:
    engine: Engine
    objective: Objective
    corpora: Sequence[Corpus]
    encoder: TextEncoder
    transcriber: Transcriber | None
    batch_seconds: float
    workers: int

    def run(self, interrupted: Callable[[], bool]) -> list[dict[str, Any]] | None:
        """A row for each set, or None if `interrupted`, which all ranks call before each batch, says so."""
        rows = []
        with self.engine.evaluating() as forward:
            for corpus in self.corpora:
                if (row := self._score(corpus, forward, interrupted)) is None:
                    return None
                rows.append(row)
        return rows

    def _score(self, corpus: Corpus, forward: Any, interrupted: Callable[[], bool]) -> dict[str, Any] | None:
        model, ranks = self.engine.model, self.engine.ranks
        requests = evaluation_requests(corpus, self.encoder, model, self.batch_seconds, Split(ranks.rank, ranks.count))
        transcripts: dict[int, str] = {}
        tables, terms = [], {}
        with loading(requests, self.workers, pin=ranks.device.type == "cuda") as works:
            for work in works:
                if interrupted():
                    return None
                (batch,) = work.batches
                trainable = [place for place, row in enumerate(batch.rows) if row.weight]
                scored = batch.select(trainable) if trainable else Batch.of([], [])
                terms, counts = forward(lambda model, batch: model.losses(batch), scored), model.counts(scored)
                sums = by_corpus({name: term.sums for name, term in terms.items()}, scored, 1).cpu()
                tables.append(torch.stack([sums, by_corpus({name: counts[name] for name in terms}, scored, 1)]))
                assert self.transcriber is not None
                found, unreadable = self.transcriber.of_work(work, forward)
                warn_of(f"{corpus.name} (validation)", unreadable, "scored as empty for ")
                transcripts |= {row: each.text for row, each in found.items()}
        losses: dict[str, Any] = {"loss": None}
        if tables:
            sums, denominators = ranks.sum(torch.stack(tables).sum(0))
            if denominators.any():
                losses = Losses(list(terms), sums, denominators, [term.coefficient for term in terms.values()]).as_row()
        gathered = {row: text for part in ranks.gather(transcripts) for row, text in part.items()}
        references = {row: corpus.index[row] for row in corpus.rows.tolist()}
        pairs, audio = (
            paired(references, gathered, self.encoder.normaliser),
            [each.audio for each in references.values()],
        )
        shown = [
            {"id": pairs[place].id, "alignment": align(pairs[place])[:_MOST_UNITS], "audio": audio[place]}
            for place in worst(pairs, _MOST_SHOWN)
        ]
        diagnosis = {"confusions": confusions(pairs, 2 * _MOST_SHOWN), "worst": shown}
        return {"set": corpus.name, **losses, **totals(pairs), **self.objective.judge(pairs), "diagnosis": diagnosis}
