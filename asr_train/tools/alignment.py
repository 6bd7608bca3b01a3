"""Cuts each recording of a corpus by its transcript, and writes the cuts as a manifest."""

import json
import logging
from typing import Any, NamedTuple

from tqdm import tqdm

from asr_train.audio.reading import AudioError
from asr_train.core.batch import Row
from asr_train.core.errors import UserError, counted
from asr_train.core.utterance import Utterance
from asr_train.data.formats.native import as_row
from asr_train.data.formats.source import ReadOptions
from asr_train.data.packing import MANIFEST
from asr_train.inference.aligning import align_recording, cut_utterance
from asr_train.inference.cutting import Cut, LeftOut, Limits
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcribing import open_for_decoding, require_word_times
from asr_train.storage.outputs import Outputs
from asr_train.text.scripts import words_of
from asr_train.tools.corpora import open_transcribed

logger = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 100


class Omission(NamedTuple):
    """A stretch of a recording that is in no cut. Its times count from the start of the file."""

    id: str
    start: float
    end: float
    text: str  # of the transcript; this or the next may be empty
    heard: str  # by the model

    def describe(self) -> str:
        if self.text and self.heard:
            cause = "text and speech differ"
        elif self.text:
            cause = "text without speech"
        else:
            cause = "speech without text"
        span = f"{tqdm.format_interval(self.start)} to {tqdm.format_interval(self.end)}"
        lines = [f"Left out of {self.id}, {span}, {cause}"]
        if self.text:
            lines.append(f"  text: {_shortened(self.text)}")
        if self.heard:
            lines.append(f"  heard: {_shortened(self.heard)}")
        return "\n".join(lines)


class AlignmentResult(NamedTuple):
    cuts: list[dict[str, Any]]  # the rows of the manifest
    left_out: list[Omission]
    is_complete: bool  # whether every recording gave a cut
    summary: str


def align(
    model: ModelChoice, data: str, out: str, reading: ReadOptions, decoding: DecodingOptions, limits: Limits
) -> AlignmentResult:
    """Writes the manifest `out`, of the stretches in which the transcripts agree with what the model hears."""
    outputs = Outputs([data], [model.name, *decoding.files])
    manifest = outputs.file(out, MANIFEST)
    corpus = open_transcribed(data, reading, outputs)
    opened = open_for_decoding(model)
    transcriber = opened.transcriber(decoding.settings, detailed=True)
    require_word_times(transcriber, "aligning")
    transcripts = opened.transcribe_corpus(corpus, transcriber, opened.batching(decoding))
    rows = []
    left_out = []
    words = 0
    aligned = 0
    for place, transcript in sorted(transcripts.items()):
        utterance = corpus.index[place]
        utterance = utterance._replace(language=transcriber.named_language or utterance.language)
        try:
            cuts = align_recording(Row(utterance, int(corpus.index.samples[place])), transcript, limits)
        except AudioError as error:
            raise UserError(f"{utterance.id}: {error}") from error
        rows += [_manifest_row(utterance, number, cut) for number, cut in enumerate(cuts.kept, 1)]
        left_out += [_omission(utterance, each) for each in cuts.left_out]
        words += len(words_of(utterance.text or ""))
        if cuts.kept:
            aligned += 1
        else:
            logger.warning("%s: nothing of its transcript was heard.", utterance.id)
    if not rows:
        example = ""
        if left_out:
            example = f"\n{left_out[0].describe()}"
        raise UserError(
            f"Nothing could be aligned. Are these the right transcripts? Try --language or a better model.{example}"
        )
    manifest.write(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    kept_time = tqdm.format_interval(sum(row["duration"] for row in rows))
    kept_words = sum(len(words_of(row["text"])) for row in rows)
    summary = (
        f"{out} has {counted(len(rows), 'cut')} of {counted(aligned, 'recording')}: {kept_time} of "
        f"{tqdm.format_interval(corpus.seconds)}, with {min(kept_words / words, 1):.1%} of the transcripts' words."
    )
    if aligned < len(corpus.index):
        summary += f" The result is incomplete: {counted(len(corpus.index) - aligned, 'recording')} gave no cut."
    return AlignmentResult(rows, left_out, aligned == len(corpus.index), summary)


def _manifest_row(utterance: Utterance, number: int, cut: Cut) -> dict[str, Any]:
    part = cut_utterance(utterance, number, cut)
    return as_row(part, part.audio.duration) | {"confidence": cut.confidence}


def _omission(utterance: Utterance, stretch: LeftOut) -> Omission:
    start = round(utterance.audio.start + stretch.start, 3)
    end = round(utterance.audio.start + stretch.end, 3)
    return Omission(utterance.id, start, end, stretch.text, stretch.heard)


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
