"""Ranks a corpus's transcripts by how far each is from what a model hears."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.core.errors import UserError, counted
from asr_train.data.formats.source import ReadOptions
from asr_train.data.packing import MANIFEST, manifest_lines
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcribing import open_for_decoding
from asr_train.storage.outputs import Outputs
from asr_train.text.normalise import NAMED
from asr_train.text.scripts import romanised
from asr_train.tools.corpora import open_transcribed

logger = logging.getLogger(__name__)

_SPARE_LETTERS = 5  # so that one misheard letter does not condemn a short clip
_LEAST_EXCESS = 0.2
_SPREADS = 3
_DIGIT = re.compile(r"\d")
_UNRELATED = 0.6  # two sentences that have nothing to do with each other score more


class AuditEntry(NamedTuple):
    id: str
    score: float
    text: str | None
    heard: str


class AuditResult(NamedTuple):
    ranked: list[AuditEntry]  # the most doubtful first
    limit: float  # the score above which a transcript is doubted
    is_complete: bool  # whether every utterance could be judged
    summary: str


def audit(
    model: ModelChoice,
    data: str,
    reading: ReadOptions,
    decoding: DecodingOptions,
    max_score: float | None = None,
    page: str | None = None,
    clean: str | None = None,
) -> AuditResult:
    """Scores each transcript. `page` gets the worst to listen to, and `clean` a manifest without the doubted ones."""
    from asr_train.report.page import AUDIT_PAGE, MOST_AUDITED, render_audit  # too slow to import for other tools

    if max_score is not None and not 0 <= max_score <= 1:
        raise UserError(f"max_score is {max_score}, but must be from 0 to 1.")
    outputs = Outputs([data], [model.name, *decoding.files])
    page_file = None if page is None else outputs.file(page, AUDIT_PAGE)
    clean_file = None if clean is None else outputs.file(clean, MANIFEST)
    corpus = open_transcribed(data, reading, outputs)
    opened = open_for_decoding(model)
    transcripts = opened.transcribe_corpus(corpus, opened.transcriber(decoding.settings), opened.batching(decoding))
    if not transcripts:
        raise UserError(f"No audio of {corpus.name} could be read. `asr-train check` says why.")
    entries = {}
    for row, transcript in sorted(transcripts.items()):
        utterance = corpus.index[row]
        score = round(mismatch(utterance.text or "", transcript.text), 4)
        entries[row] = AuditEntry(utterance.id, score, utterance.text, transcript.text)
    rows = sorted(entries, key=lambda row: -entries[row].score)
    ranked = [entries[row] for row in rows]
    limit = max_score
    if limit is None:
        limit = usual_limit([entry.score for entry in ranked])
    doubted = [row for row in rows if entries[row].score > limit]
    summary = f"{len(doubted):,} of {counted(len(ranked), 'transcript')} score above {limit:g}."
    if len(ranked) < len(corpus.index):
        summary += f" The result is incomplete: it is of {len(ranked):,} of {counted(len(corpus.index), 'utterance')}."
    if ranked[len(ranked) // 2].score > _UNRELATED:
        logger.warning("Most transcripts are unlike what was heard. Either they are wrong, or the model is no judge.")
    if page_file:
        worst = [(corpus.index[row], entries[row].score, entries[row].heard) for row in rows[:MOST_AUDITED]]
        page_file.write([render_audit(corpus.name, summary, limit, worst)])
    if clean_file:
        kept = np.ones(len(corpus.index), bool)
        kept[doubted] = False
        clean_file.write(manifest_lines(replace(corpus, chosen=kept)))
        summary += f" {clean} has all other utterances."
    return AuditResult(ranked, limit, len(ranked) == len(corpus.index), summary)


def mismatch(reference: str, hypothesis: str) -> float:
    """Returns the share of letters that differ, from 0 to below 1. Case, spaces, marks and script do not count."""
    score = _difference(reference, hypothesis)
    if _DIGIT.search(reference + hypothesis):  # the other may have an English number in words
        english = NAMED["english"]
        return min(score, _difference(english(reference), english(hypothesis)))
    return score


def _difference(reference: str, hypothesis: str) -> float:
    first = romanised(reference)
    second = romanised(hypothesis)
    return Levenshtein.distance(first, second) / (max(len(first), len(second)) + _SPARE_LETTERS)


def usual_limit(scores: Sequence[float]) -> float:
    """Returns the score above which a transcript stands out from the model's ordinary mistakes on this corpus."""
    lower, median, upper = np.percentile(scores, [25, 50, 75])
    # Where over a quarter are wrong, the spread is that between right and wrong ones.
    by_spread = min(median + _SPREADS * (upper - lower), _UNRELATED)
    return round(float(max(median + _LEAST_EXCESS, by_spread)), 3)
