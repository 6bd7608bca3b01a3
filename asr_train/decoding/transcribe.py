"""The one path from a batch to transcripts, and from transcripts to a score, for validation and every command."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus
from asr_train.decoding import ctc, generation
from asr_train.decoding.pieces import cut_at_pauses
from asr_train.models.contract import CtcModel, GenerativeModel, Recogniser
from asr_train.scoring.error_rates import score
from asr_train.text.normalise import Normaliser, join


def require_decodable(model: Recogniser) -> None:
    if not isinstance(model, CtcModel | GenerativeModel):
        raise UserError(f"{type(model).__name__} cannot transcribe: it needs `blank` and `ctc_scores`.")


def transcribe(model: Recogniser, batch: Batch) -> dict[int, str]:
    """For a batch from `evaluation_requests`: the transcripts by row of the index."""
    if batch.waveforms.shape[1] <= model.longest_clip:
        texts = _search(model, batch)
    else:
        texts = [_in_pieces(model, waveform, row) for waveform, row in zip(batch.waveforms, batch.rows, strict=True)]
    return {row.seed: text for row, text in zip(batch.rows, texts, strict=True) if row != FILLER}


def _search(model: Any, batch: Batch) -> list[str]:
    if isinstance(model, CtcModel):
        best = ctc.greedy(*model.ctc_scores(batch), model.blank)
    else:
        best = generation.greedy(model.start_generation(batch))
    return [model.tokenizer.decode(tokens) for tokens in best]


def _in_pieces(model: Recogniser, waveform: Tensor, row: Row) -> str:
    pieces = cut_at_pauses(waveform[: row.samples], model.longest_clip)
    return join([_search(model, Batch.of([piece], [replace(row, samples=len(piece))]))[0] for piece in pieces])


def score_corpus(corpus: Corpus, transcripts: Mapping[int, str], normaliser: Normaliser) -> dict[str, Any]:
    """An utterance without a transcript stays in the denominator, with every word deleted."""
    pairs = [(corpus.index[row].text or "", transcripts.get(row, "")) for row in corpus.rows.tolist()]
    totals = score([(normaliser(said), normaliser(heard)) for said, heard in pairs])
    return totals | {"unreadable": len(pairs) - len(transcripts)}
