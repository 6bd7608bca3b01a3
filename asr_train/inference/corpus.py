"""The one path from a corpus to its transcripts, for validation, a teacher's labels, the commands and Python."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import audible, cut_at_pauses, part_of, read_after
from asr_train.audio.reading import AudioError
from asr_train.audio.speech import parts_between_long_pauses, speech_parts
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.utterance import DEFAULT_BATCH_SECONDS, SAMPLE_RATE, Problem
from asr_train.data.corpus import Corpus
from asr_train.data.index.cache import reindexing_after_an_outage
from asr_train.data.loading.evaluation import Advance, Batching, EvaluationBatch, LongClip, clip_batches, corpus_batches
from asr_train.data.targets import TextEncoder
from asr_train.inference.agreement import AgreeingStream
from asr_train.inference.languages import Part, sample_of_corpus, with_language
from asr_train.inference.retrying import transcribe_with_retries
from asr_train.inference.stream import Stream
from asr_train.inference.transcriber import Observer, Transcriber
from asr_train.inference.transcript import Transcript, in_a_row
from asr_train.longform import Stretch
from asr_train.models.contract import Forward

_Part = tuple[float, Transcript]  # of a long clip, with its start in seconds
AnyStream = Stream | AgreeingStream
Tell = Callable[[str], None]  # is given the text of each part of a long clip, as soon as that is known


class Transcribed(NamedTuple):
    transcripts: dict[int, Transcript]  # by each row's `place`
    unreadable: list[Problem]


class _Spoken(NamedTuple):
    """A clip with the parts of it that the model is given."""

    clip: LongClip
    parts: list[Part]


def _ignore(samples: int) -> None:
    pass


def transcribe_corpus(
    corpus: Corpus,
    transcriber: Transcriber,
    forward: Forward,
    batching: Batching,
    needed: np.ndarray | None = None,
    text_encoder: TextEncoder | None = None,
    observer: Observer | None = None,
    advance: Advance = _ignore,
) -> Generator[Transcribed, None, None]:
    """Yields this rank's part, a batch at a time. All ranks yield equally often, so they may meet between batches.

    `needed` is a mask over the index: batches without such a row are passed over. `text_encoder` gives the rows
    their tokens, for an `observer` that computes a loss.
    """
    model = transcriber.model
    meta = corpus.index.meta
    language = transcriber.language
    model.check_labels([language] if language else meta["languages"], meta["tasks"], training=False)
    batching = transcriber.fitted(batching)
    with reindexing_after_an_outage([corpus.index]):
        transcriber = transcriber.among(sample_of_corpus(corpus, model, language, batching.retry_policy), forward)
        for loaded in corpus_batches(corpus, model, batching, text_encoder, needed, language):
            yield transcribe_batch(loaded, transcriber, forward, observer, advance, batching.seconds)


def transcribe_batch(
    loaded: EvaluationBatch,
    transcriber: Transcriber,
    forward: Forward,
    observer: Observer | None = None,
    advance: Advance = _ignore,
    batch_seconds: float = DEFAULT_BATCH_SECONDS,
    tell: Tell | None = None,
) -> Transcribed:
    """Transcribes a batch, and then its long clips, `batch_seconds` of them at a time. Only speech gets text.

    A short clip joins the long ones if it has a long pause or a change of language, or if the search has failed on it.
    """
    transcripts: dict[int, Transcript] = {}
    unreadable = list(loaded.unreadable)
    in_parts: list[_Spoken] = []
    if loaded.batch:
        transcripts, in_parts = _short_clips(loaded.batch, transcriber, forward, observer)
        advance(sum(row.samples for row in loaded.batch.rows if row.place in transcripts))
    for clip in loaded.long_clips:
        try:
            parts = transcriber.detector(forward).parts(clip, _spans_of_long_clip(clip, transcriber))
            in_parts.append(_Spoken(clip, parts))
        except AudioError as error:
            unreadable.append(error.as_problem(clip.row.utterance.id))
    most_rows = max(int(batch_seconds * SAMPLE_RATE // transcriber.model.longest_clip), len(in_parts))
    results = _in_parts(in_parts, most_rows, transcriber, forward, advance, tell)
    for (clip, _), result in zip(in_parts, results, strict=True):
        if isinstance(result, AudioError):
            unreadable.append(result.as_problem(clip.row.utterance.id))
        else:
            transcripts[clip.row.place] = result
    spelt = {place: transcript.spelt_by(transcriber.speller) for place, transcript in transcripts.items()}
    return Transcribed(spelt, unreadable)


def transcribe_samples(
    transcriber: Transcriber, forward: Forward, language: str | None, samples: np.ndarray
) -> Transcript:
    """The transcript of one clip in memory, whose row has this language."""
    row = Row(FILLER.utterance._replace(language=transcriber.language or language), len(samples), place=0)
    (loaded,) = clip_batches([row], [partial(part_of, samples)], transcriber.model, Batching())
    return transcribe_batch(loaded, transcriber, forward).transcripts[0]


def open_stream(transcriber: Transcriber, forward: Forward, language: str | None = None) -> AnyStream:
    """A stream for one recording, whose row has this language. The transcriber must have a chunk size."""
    if transcriber.has_session:
        return Stream(transcriber, forward, language)
    offline = transcriber.with_options(replace(transcriber.config, chunk_ms=None), confidence=True, word_times=True)
    last_text = ""

    def decode(samples: np.ndarray) -> Transcript:
        nonlocal last_text  # which was of much the same audio
        transcript = transcribe_samples(offline.expecting(last_text), forward, language, samples)
        last_text = transcript.text
        return transcript

    return AgreeingStream(decode, transcriber.config)


def _short_clips(
    batch: Batch, transcriber: Transcriber, forward: Forward, observer: Observer | None
) -> tuple[dict[int, Transcript], list[_Spoken]]:
    """The transcripts of the clips that the model takes whole, by their `place`; and the other clips."""
    detector = transcriber.detector(forward)
    needs_a_stream = transcriber.streams and not transcriber.has_session
    clips = []
    whole = []
    for number, (row, waveform) in enumerate(zip(batch.rows, batch.waveforms.numpy(), strict=True)):
        clip = LongClip(row, partial(part_of, waveform))
        spans = [(0, row.samples)]
        if transcriber.config.detects_speech:
            spans = speech_parts(waveform[: row.samples])
        if spans == [(0, row.samples)] and not needs_a_stream and not detector.changes_language(clip):
            whole.append(number)
        clips.append((clip, spans))
    found = _of_rows(batch, whole, transcriber, forward, observer)
    transcripts = {}
    others = []
    for number, (clip, spans) in enumerate(clips):
        if not spans:
            transcripts[clip.row.place] = in_a_row([], transcriber.timing_head is not None, with_segments=False)
        elif number in found and not found[number].has_failed:
            transcripts[clip.row.place] = found[number]
        else:
            others.append(_Spoken(clip, detector.parts(clip, spans)))
    return transcripts, others


def _of_rows(
    batch: Batch, wanted: list[int], transcriber: Transcriber, forward: Forward, observer: Observer | None
) -> dict[int, Transcript]:
    """The transcripts of some rows, by their number in the batch. An observer is shown the other rows too."""
    if observer or len(wanted) == len(batch.rows):
        found = transcribe_with_retries(batch, transcriber, forward, observer)
        return {number: found[number] for number in wanted}
    if not wanted:
        return {}
    return dict(zip(wanted, transcribe_with_retries(batch.select(wanted), transcriber, forward), strict=True))


def _spans_of_long_clip(clip: LongClip, transcriber: Transcriber) -> list[tuple[int, int]]:
    if transcriber.streams or not transcriber.config.detects_speech:
        return [(0, clip.row.samples)]
    if transcriber.long_form:  # a part's windows wait for each other, but those of different parts share a batch
        return parts_between_long_pauses(clip.read, clip.row.samples, transcriber.model.longest_clip)
    return parts_between_long_pauses(clip.read, clip.row.samples)


def _in_parts(
    clips: list[_Spoken],
    most_rows: int,
    transcriber: Transcriber,
    forward: Forward,
    advance: Advance,
    tell: Tell | None,
) -> list[Transcript | AudioError]:
    """Transcribes each part as a clip of its own, and joins each clip's transcripts at their times."""
    if transcriber.streams:  # a stream hears everything, and finds the speech itself
        clips = [_Spoken(clip, [Part(0, clip.row.samples, clip.row.utterance.language)]) for clip, _ in clips]
    pieces = [_piece(clip, part) for clip, parts in clips for part in parts]
    advance(sum(clip.row.samples for clip, _ in clips) - sum(piece.row.samples for piece in pieces))
    found = iter(_long_clips(pieces, most_rows, transcriber, forward, advance, tell))
    return [_joined(each, list(islice(found, len(each.parts))), transcriber) for each in clips]


def _piece(clip: LongClip, part: Part) -> LongClip:
    row = replace(with_language(clip.row, part.language), samples=part.end - part.start)
    return LongClip(row, partial(read_after, clip.read, part.start))


def _joined(
    spoken: _Spoken, results: list[list[_Part] | AudioError], transcriber: Transcriber
) -> Transcript | AudioError:
    languages = Counter[str | None]()  # with their samples
    timed: list[_Part] = []
    for part, result in zip(spoken.parts, results, strict=True):
        if isinstance(result, AudioError):
            return result
        languages[part.language] += part.end - part.start
        timed += [(part.start / SAMPLE_RATE + start, transcript) for start, transcript in result]
    transcript = in_a_row(timed, transcriber.timing_head is not None, with_segments=transcriber.long_form is not None)
    language = max(languages, key=languages.__getitem__, default=spoken.clip.row.utterance.language)
    return transcript._replace(language=transcriber.language_of(with_language(spoken.clip.row, language)))


def _long_clips(
    clips: list[LongClip],
    most_rows: int,
    transcriber: Transcriber,
    forward: Forward,
    advance: Advance,
    tell: Tell | None,
) -> list[list[_Part] | AudioError]:
    """Transcribes clips bit by bit: in the model's own windows, as a stream, or cut at pauses."""

    def told(parts: Iterable[_Part]) -> list[_Part]:
        kept = []
        for start, transcript in parts:
            kept.append((start, transcript))
            if tell:
                tell(transcriber.speller.text(transcript.text))
        return kept

    results: list[list[_Part] | AudioError] = []
    long_form = transcriber.long_form
    if long_form:
        detects_speech = transcriber.config.detects_speech
        at_once = most_rows if tell else len(clips)
        for first in range(0, len(clips), max(at_once, 1)):
            group = clips[first : first + at_once]
            for stretches in long_form.transcribe(group, most_rows, detects_speech, forward, advance):
                results.append(stretches if isinstance(stretches, AudioError) else told(map(_as_part, stretches)))
        return results
    parts_of = _as_a_stream if transcriber.streams else _between_pauses
    for clip in clips:
        try:
            results.append(told(parts_of(clip, transcriber, forward, advance)))
        except AudioError as error:
            results.append(error)
    return results


def _as_part(stretch: Stretch) -> _Part:
    transcript = Transcript([(stretch.text, stretch.score)], stretch.words, stretch.confidence, stretch.segments)
    return stretch.start, transcript


def _as_a_stream(clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance) -> Iterator[_Part]:
    """A stream's times count from its own start."""
    stream = open_stream(transcriber, forward, clip.row.utterance.language)
    longest = transcriber.model.longest_clip
    for start in range(0, clip.row.samples, longest):
        samples = clip.read(start, min(longest, clip.row.samples - start))
        yield from ((0.0, segment) for segment in stream.accept(samples))
        advance(len(samples))
    yield from ((0.0, segment) for segment in stream.finish())


def _between_pauses(clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance) -> Iterator[_Part]:
    done = 0
    for samples in cut_at_pauses(clip.read, clip.row.samples, transcriber.model.longest_clip):
        batch = Batch.of([torch.from_numpy(audible(samples))], [replace(clip.row, samples=len(samples))])
        (transcript,) = transcribe_with_retries(batch, transcriber, forward)
        yield done / SAMPLE_RATE, transcript
        done += len(samples)
        advance(len(samples))
