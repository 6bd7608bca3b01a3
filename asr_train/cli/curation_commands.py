"""The commands that prepare data with a model's help: `align` and `audit`."""

import json
import logging
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from asr_train.audio.reading import AudioError
from asr_train.cli.decode_commands import load_model
from asr_train.cli.inputs import open_corpus
from asr_train.core.batch import Row
from asr_train.core.errors import UserError, counted
from asr_train.core.problems import Reason
from asr_train.core.utterance import Utterance
from asr_train.data.corpus import Corpus, untranscribed, warn_of
from asr_train.data.formats.native import as_row
from asr_train.data.listing import MANIFEST, manifest_lines
from asr_train.inference import transcribing
from asr_train.report.audit_page import AUDIT_PAGE, MOST_SHOWN, render_audit
from asr_train.storage.outputs import Outputs
from asr_train.text.scripts import words_of
from asr_train.tools import alignment
from asr_train.tools.audit import UNRELATED, mismatch, usual_limit
from asr_train.tools.cutting import Cut, LeftOut, Limits

logger = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 100


def align(options: Namespace) -> int:
    """The exit status is 1 if some recording gave no cut."""
    outputs = Outputs([options.data], [options.model, options.lm, options.hotwords])
    out = outputs.file(options.out, MANIFEST)
    corpus = _transcribed(options, outputs)
    model = load_model(options, detailed=True)
    limits = Limits(options.max_seconds, options.min_confidence)
    model.require_word_times("aligning")
    found = transcribing.transcribe(model, corpus, model.batching(options.batch_seconds, options.workers))
    rows = []
    words = 0
    aligned = 0
    for place, transcript in sorted(found.items()):
        utterance = corpus.index[place]
        try:
            cuts = alignment.align(Row(utterance, int(corpus.index.samples[place])), transcript, limits)
        except AudioError as error:
            raise UserError(f"{utterance.id}: {error}") from error
        labelled = utterance._replace(language=utterance.language or options.language)
        rows += [_row(labelled, number, cut) for number, cut in enumerate(cuts.kept, 1)]
        words = words + len(words_of(utterance.text or ""))
        aligned = aligned + bool(cuts.kept)
        for each in cuts.left_out:
            print(_as_json(utterance, each) if options.json else _as_text(utterance, each))
        if not cuts.kept:
            logger.warning("%s: nothing of its transcript was heard.", utterance.id)
    if not rows:
        raise UserError("Nothing could be aligned. Are these the right transcripts? Try --language or a better model.")
    out.write(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    seconds = sum(row["duration"] for row in rows)
    kept = sum(len(words_of(row["text"])) for row in rows)
    logger.info(
        "%s has %s of %s: %s of %s, with %.1f%% of the transcripts' words.",
        *(options.out, counted(len(rows), "cut"), counted(aligned, "recording")),
        *(tqdm.format_interval(seconds), tqdm.format_interval(corpus.seconds), 100 * min(kept / words, 1)),
    )
    return int(aligned < len(corpus.index))


def _row(utterance: Utterance, number: int, cut: Cut) -> dict[str, Any]:
    audio = utterance.audio._replace(start=round(utterance.audio.start + cut.start, 3))
    part = utterance._replace(id=f"{utterance.id}-{number:04d}", audio=audio, text=cut.text, rejected=None)
    return as_row(part, round(cut.end - cut.start, 3)) | {"confidence": cut.confidence}


def _as_json(utterance: Utterance, left_out: LeftOut) -> str:
    times = {key: round(utterance.audio.start + getattr(left_out, key), 3) for key in ("start", "end")}
    return json.dumps({"id": utterance.id} | left_out._asdict() | times, ensure_ascii=False)


def _as_text(utterance: Utterance, left_out: LeftOut) -> str:
    start, end = (tqdm.format_interval(utterance.audio.start + each) for each in (left_out.start, left_out.end))
    texts = {"text": left_out.text, "heard": left_out.heard}
    what = (
        "text and speech differ"
        if all(texts.values())
        else "text without speech"
        if left_out.text
        else "speech without text"
    )
    lines = [f"  {name}: {_shortened(text)}" for name, text in texts.items() if text]
    return "\n".join([f"Left out of {utterance.id}, {start} to {end}, {what}", *lines])


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:half]} … {text[-half:]}"


def audit(options: Namespace) -> int:
    """The exit status is 1 if some utterance could not be judged."""
    outputs = Outputs([options.data], [options.model, options.lm, options.hotwords])
    page = None if options.page is None else outputs.file(options.page, AUDIT_PAGE)
    clean = None if options.clean is None else outputs.file(options.clean, MANIFEST)
    corpus = _transcribed(options, outputs)
    model = load_model(options)
    found = transcribing.transcribe(model, corpus, model.batching(options.batch_seconds, options.workers))
    if not found:
        raise UserError(f"No audio of {corpus.name} could be read. `asr-train check` says why.")
    scores = {row: round(mismatch(corpus.index[row].text or "", found[row].text), 4) for row in sorted(found)}
    ranked = sorted(scores, key=lambda row: -scores[row])
    limit = usual_limit(list(scores.values())) if options.max_score is None else options.max_score
    doubted = [row for row in ranked if scores[row] > limit]
    summary = f"{len(doubted):,} of {counted(len(ranked), 'transcript')} score above {limit:g}."
    if scores[ranked[len(ranked) // 2]] > UNRELATED:
        logger.warning("Most transcripts are unlike what was heard. Either they are wrong, or the model is no judge.")
    if page:
        worst = [(corpus.index[row], scores[row], found[row].text) for row in ranked[:MOST_SHOWN]]
        page.write([render_audit(corpus.name, summary, limit, worst)])
    if clean:
        kept = np.ones(len(corpus.index), bool)
        kept[doubted] = False
        clean.write(manifest_lines(replace(corpus, chosen=kept)))
    for row in ranked:
        utterance = corpus.index[row]
        entry = {"id": utterance.id, "score": scores[row], "text": utterance.text, "heard": found[row].text}
        print(json.dumps(entry, ensure_ascii=False))
    logger.info("%s%s", summary, f" {options.clean} has all other utterances." if clean else "")
    return int(len(found) < len(corpus.index))


def _transcribed(options: Namespace, outputs: Outputs) -> Corpus:
    """The utterances that have a transcript."""
    corpus = open_corpus(options.data, options)
    outputs.require_unread(corpus.index.meta["files"])
    missing = untranscribed(corpus.index)
    if missing.all():
        raise UserError(f"{corpus.name} has no transcripts. Put each beside its recording, as talk.txt for talk.wav.")
    warn_of(
        corpus.name,
        [each for _, each in corpus.index.problems() if each.reason is Reason.NO_TRANSCRIPT],
        "passed over for ",
    )
    return replace(corpus, chosen=~missing)
