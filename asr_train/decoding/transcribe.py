"""The one path from a batch to transcripts, and from transcripts to a score, for validation and every command."""

from collections.abc import Mapping
from typing import Any

from asr_train.core.batch import FILLER, Batch
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus
from asr_train.decoding import ctc
from asr_train.models.contract import CtcModel, Recogniser
from asr_train.scoring.error_rates import score
from asr_train.text.normalise import Normaliser


def require_decodable(model: Recogniser) -> None:
    if not isinstance(model, CtcModel):
        raise UserError(f"{type(model).__name__} cannot transcribe: it needs `blank` and `ctc_scores`.")


def transcribe(model: Recogniser, batch: Batch) -> dict[int, str]:
    """For a batch from `evaluation_requests`: the transcripts by row of the index."""
    assert isinstance(model, CtcModel)
    tokens = ctc.greedy(*model.ctc_scores(batch), model.blank)
    return {
        row.seed: model.tokenizer.decode(best) for row, best in zip(batch.rows, tokens, strict=True) if row != FILLER
    }


def score_corpus(corpus: Corpus, transcripts: Mapping[int, str], normaliser: Normaliser) -> dict[str, Any]:
    """An utterance without a transcript stays in the denominator, with every word deleted."""
    pairs = [(corpus.index[row].text or "", transcripts.get(row, "")) for row in corpus.rows.tolist()]
    totals = score([(normaliser(said), normaliser(heard)) for said, heard in pairs])
    return totals | {"unreadable": len(pairs) - len(transcripts)}
