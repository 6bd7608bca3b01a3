"""The one path from audio to transcripts, for validation, every command and the Python API."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.pieces import cut_at_pauses
from asr_train.audio.reading import AudioError
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Problem
from asr_train.data.loader import Work, read_part
from asr_train.decoding import ctc, generation
from asr_train.decoding.config import DecodingConfig
from asr_train.decoding.hypothesis import Hypothesis, Transcript
from asr_train.decoding.language_model import LexiconSearch
from asr_train.decoding.word_times import timed_words
from asr_train.models.contract import CtcModel, Forward, Recogniser
from asr_train.text.normalise import join


class Transcriber:
    """`forward` runs a computation on a batch: on the right device, and in training under the engine's autocast."""

    def __init__(self, model: Recogniser, config: DecodingConfig, word_times: bool = False) -> None:
        self.model: Any = model
        self.config, self.has_ctc = config, isinstance(model, CtcModel)
        needs = {
            "greedy": self.has_ctc or model.generates,
            "ctc_beam": self.has_ctc,
            "attention_beam": model.generates,
            "rescoring": self.has_ctc and model.generates,
        }
        if not needs["greedy"]:
            raise UserError(f"{type(model).__name__} cannot transcribe: it needs `ctc_scores` or `start_generation`.")
        if not needs[config.method]:
            possible = ", ".join(method for method, met in needs.items() if met)
            raise UserError(f"This {type(model).__name__} cannot decode with {config.method}. Choose from: {possible}.")
        self.pieces = model.tokenizer.pieces() if word_times and self.has_ctc else None
        self.blank: int = getattr(model, "blank", -1)
        self.lexicon_search = LexiconSearch(config, model.tokenizer, self.blank) if config.lm else None

    def of_work(self, work: Work, forward: Forward) -> tuple[dict[int, Transcript], list[Problem]]:
        """For work from `evaluation_requests`: transcripts by row of the index, and what could not be read."""
        (batch,), unreadable = work.batches, list(work.skipped)
        found = forward(self._of_batch, batch) if batch.rows != (FILLER,) else []
        transcripts = {row.place: transcript for row, transcript in zip(batch.rows, found, strict=False)}
        for row in work.long_rows:
            try:
                transcripts[row.place] = self.in_pieces(row, partial(read_part, row), forward)
            except AudioError as error:
                unreadable.append(Problem(row.utterance.id, error.reason, error.detail))
        return transcripts, unreadable

    def in_pieces(self, row: Row, read: Callable[[int, int], np.ndarray], forward: Forward) -> Transcript:
        """Holds one piece in memory at a time. Audio of several pieces has a single hypothesis."""
        parts, words, offset = [], [], 0.0
        for piece in cut_at_pauses(read, row.samples, self.model.longest_clip):
            (part,) = forward(self._of_batch, Batch.of([torch.from_numpy(piece)], [replace(row, samples=len(piece))]))
            parts.append(part)
            for word in part.words or ():
                words.append(word._replace(start=round(word.start + offset, 3), end=round(word.end + offset, 3)))
            offset += len(piece) / SAMPLE_RATE
        whole = join([part.text for part in parts]), sum(part.nbest[0][1] for part in parts)
        confidence = min(part.confidence for part in parts)
        return parts[0] if len(parts) == 1 else Transcript([whole], words if self.pieces else None, confidence)

    def _of_batch(self, model: Any, batch: Batch) -> list[Transcript]:
        method, scores = self.config.method, []
        if self.has_ctc and (method != "attention_beam" or self.pieces):
            scores = ctc.scores_by_clip(model, batch)
        if method == "attention_beam":
            found = generation.beam_search(model.start_generation(batch), self.config.beam, self.config.length_penalty)
        elif not self.has_ctc:
            found = generation.beam_search(model.start_generation(batch), 1)
        else:
            found = [self._search_ctc(row) for row in scores]
        if method == "rescoring":
            found = self._rescored(model, batch, found)
        transcripts = []
        for place, hypotheses in enumerate(found):
            nbest: dict[str, float] = {}
            for hypothesis in hypotheses:  # different tokens may spell one text
                nbest.setdefault(model.tokenizer.decode(hypothesis.tokens), hypothesis.score)
            words, seconds = None, batch.rows[place].samples / SAMPLE_RATE
            if self.pieces:
                words = timed_words(scores[place], hypotheses[0].tokens, self.blank, self.pieces, seconds)
            confidence = self._confidence(hypotheses[0], scores[place] if scores else None)
            transcripts.append(Transcript(list(nbest.items()), words, confidence))
        return transcripts

    def _confidence(self, best: Hypothesis, scores: Tensor | None) -> float:
        if scores is not None and self.config.method != "attention_beam":
            return math.exp(ctc.log_likelihood(scores, best.tokens, self.blank) / max(len(best.tokens), 1))
        penalty = self.config.length_penalty if self.config.method == "attention_beam" else 0
        return math.exp(best.score * (len(best.tokens) + 1) ** (penalty - 1))

    def _search_ctc(self, scores: Tensor) -> list[Hypothesis]:
        if self.config.method == "greedy":
            return [ctc.greedy(scores, self.blank)]
        if self.lexicon_search:
            return self.lexicon_search(scores)[: self.config.beam]
        return ctc.prefix_beam(scores, self.blank, self.config.beam)

    def _rescored(self, model: Any, batch: Batch, found: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
        candidates, weight = [[each.tokens for each in row] for row in found], self.config.ctc_weight
        rescored = []
        for row, scores in zip(
            found, generation.sequence_scores(model.start_generation(batch), candidates), strict=True
        ):
            pairs = zip(row, scores, strict=True)
            mixed = [Hypothesis(each.tokens, weight * each.score + (1 - weight) * score) for each, score in pairs]
            rescored.append(sorted(mixed, key=lambda each: -each.score))
        return rescored


def plain_forward(model: Recogniser) -> Forward:
    """For a model outside an engine."""

    @torch.no_grad()
    def forward(compute: Any, batch: Batch) -> Any:
        return compute(model, batch.to(next(model.parameters()).device))

    return forward
