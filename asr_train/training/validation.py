"""Loss and error rates on the validation sets, with each utterance counted once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from asr_train.core.batch import Batch
from asr_train.data.corpus import Corpus
from asr_train.data.loader import loading
from asr_train.data.sampler import Split, evaluation_requests
from asr_train.data.targets import TextEncoder
from asr_train.decoding.transcribe import score_corpus, transcribe
from asr_train.engine.base import Engine
from asr_train.training.step import Losses, by_corpus


@dataclass(frozen=True)
class Validator:
    engine: Engine
    corpora: Sequence[Corpus]
    encoder: TextEncoder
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
                transcripts |= forward(transcribe, batch)
        losses: dict[str, Any] = {"loss": None}
        if tables:
            sums, totals = ranks.sum(torch.stack(tables).sum(0))
            if totals.any():
                losses = Losses(list(terms), sums, totals, [term.coefficient for term in terms.values()]).as_row()
        gathered = {row: text for part in ranks.gather(transcripts) for row, text in part.items()}
        return {"set": corpus.name, **losses, **score_corpus(corpus, gathered, self.encoder.normaliser)}
