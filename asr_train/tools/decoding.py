"""Runs a model on data: transcribes them, makes their subtitles, or scores the transcripts."""

import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.checkpoint.layout import META, find_model
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.data.corpus import Corpus, keep_apart, transcribed_part, warn_of, whole_corpus, without_audio
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import index_of_files
from asr_train.engine.ranks import Ranks
from asr_train.inference import subtitles
from asr_train.inference.config import DecodingConfig
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel, open_for_decoding, require_word_times
from asr_train.inference.transcript import Transcript
from asr_train.models.store.metadata import METADATA, write_decoding
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.search import token_lm
from asr_train.storage.id_lines import TRANSCRIPTS, id_line
from asr_train.storage.outputs import OutputFile, Outputs
from asr_train.storage.writing import writing
from asr_train.text.arpa import ARPA
from asr_train.text.normalise import Normaliser, name_of, named_normaliser
from asr_train.tools.columns import groups_by, require_columns
from asr_train.tools.corpora import open_corpus, require_data, require_unread

logger = logging.getLogger(__name__)

_SAVED_LM = "lm.arpa"


class TranscribedCorpus(NamedTuple):
    corpus: Corpus
    transcripts: dict[int, Transcript]  # by row of the index; a clip that could not be read has none

    @property
    def is_complete(self) -> bool:
        return len(self.transcripts) == len(self.corpus)

    @property
    def seconds(self) -> float:
        """The length of the audio that was transcribed."""
        return sum(int(self.corpus.index.samples[row]) for row in self.transcripts) / SAMPLE_RATE

    def lines(self) -> Iterator[str]:
        """Yields ID<TAB>text for each transcript. An empty line for an unread clip would be scored as deletions."""
        for row, utterance in enumerate(self.corpus.index):
            if row in self.transcripts:
                yield id_line(utterance.id, self.transcripts[row].text_with_speakers)

    def json_rows(self, nbest: int | None = None) -> Iterator[dict[str, Any]]:
        for row, utterance in enumerate(self.corpus.index):
            if row in self.transcripts:
                yield {"id": utterance.id} | self.transcripts[row].as_json(nbest)
            else:
                yield {"id": utterance.id, "text": None}

    def pairs(self, normaliser: Normaliser) -> list[Pair]:
        return self.corpus.pairs({row: transcript.text for row, transcript in self.transcripts.items()}, normaliser)


def transcribe(
    model: ModelChoice,
    data: Sequence[str],
    reading: ReadOptions,
    decoding: DecodingOptions,
    detailed: bool = False,
    nbest: int | None = None,
) -> Iterator[TranscribedCorpus]:
    """Yields each corpus once it is transcribed, and keeps it open until the iteration ends.

    `detailed` adds confidences and word times. `nbest` is the number of hypotheses that the search must allow.
    """
    with _open_inputs(data, reading) as corpora:
        opened = open_for_decoding(model)
        transcriber = opened.transcriber(decoding.settings, detailed or decoding.each_channel)
        if nbest and decoding.each_channel:
            raise UserError("Merged channels have one hypothesis. Leave out --nbest.")
        if nbest and nbest > transcriber.config.most_hypotheses:
            raise UserError(f"--nbest {nbest} needs a beam at least as wide. Set --method and --beam.")
        for corpus in corpora:
            yield TranscribedCorpus(corpus, _transcripts(opened, corpus, transcriber, decoding))


def _transcripts(
    opened: OpenModel, corpus: Corpus, transcriber: Transcriber, decoding: DecodingOptions
) -> dict[int, Transcript]:
    if not decoding.each_channel:
        return opened.transcribe_corpus(corpus, transcriber, opened.batching(decoding))
    require_word_times(transcriber, "merging channels")
    warn_of(corpus.name, without_audio(corpus), "not transcribed for ")
    transcripts = {}
    for row in np.flatnonzero(corpus.chosen & (corpus.index.samples > 0)).tolist():
        utterance = corpus.index[row]
        language = transcriber.language or utterance.language
        try:
            transcripts[row], _ = opened.transcribe_channels(utterance.audio, transcriber, language)
        except UserError as error:
            logger.warning("%s is not transcribed: %s", utterance.id, error)
    return transcripts


@contextmanager
def _open_inputs(data: Sequence[str], reading: ReadOptions) -> Iterator[list[Corpus]]:
    """Opens the data. Audio files that are named one after another make one corpus, to be decoded in batches."""
    require_data(data)
    reading = replace(reading, transcripts_beside=False)
    corpora = []
    with ExitStack() as stack:
        for are_audio, group in groupby(data, lambda path: _is_audio_file(Path(path), reading)):
            paths = list(group)
            if are_audio:
                name = paths[0] if len(paths) == 1 else "the audio files"
                index = stack.enter_context(index_of_files(paths, reading.channel))
                corpora.append(whole_corpus(name, index))
            else:
                corpora += [open_corpus(path, reading) for path in paths]
        keep_apart(corpora)
        yield corpora


def _is_audio_file(path: Path, reading: ReadOptions) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES and path.is_file() and reading.format in (None, "audio")


class SubtitleResult(NamedTuple):
    text: str  # the one recording's subtitles, if no folder was named for them
    is_complete: bool  # whether all audio could be read


def make_subtitles(
    model: ModelChoice,
    data: Sequence[str],
    reading: ReadOptions,
    decoding: DecodingOptions,
    kind: str,
    folder: str | None = None,
) -> SubtitleResult:
    """Writes a file of this kind, srt or vtt, into `folder` for each recording. All are checked before decoding."""
    with _open_inputs(data, reading) as corpora:
        recordings = [utterance for corpus in corpora for utterance in corpus.index]
        files = {}
        if folder is not None:
            outputs = Outputs(data, [model.name, *decoding.files])
            files = _subtitle_files(recordings, data, folder, kind, outputs)
            require_unread(outputs, corpora)
        elif len(recordings) > 1:
            count = len(recordings)
            raise UserError(f"There are {count} recordings. Name a folder for their subtitles with --output-dir.")
        opened = open_for_decoding(model)
        transcriber = opened.transcriber(decoding.settings, detailed=True)
        require_word_times(transcriber, "subtitles")
        text = ""
        done = 0
        for corpus in corpora:
            transcripts = _transcripts(opened, corpus, transcriber, decoding)
            done += len(transcripts)
            for row, transcript in sorted(transcripts.items()):
                seconds = int(corpus.index.samples[row]) / SAMPLE_RATE
                lines = transcript.subtitles(kind, seconds)
                if files:
                    file = files[corpus.index[row]]
                    file.write(lines)
                    logger.info("Wrote %s", file.path)
                else:
                    text = "".join(lines)
    return SubtitleResult(text, done == len(recordings))


def _subtitle_files(
    recordings: list[Utterance], data: Sequence[str], folder: str, kind: str, outputs: Outputs
) -> dict[Utterance, OutputFile]:
    names = [_subtitle_name(recording, data) for recording in recordings]
    counts = Counter(names)
    for place, recording in enumerate(recordings):
        if counts[names[place]] > 1:
            names[place] = _id_as_name(recording.id)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(f"Two recordings are named '{repeated[0]}', so their subtitles would be one file. Rename one.")
    files = {}
    for recording, name in zip(recordings, names, strict=True):
        path = Path(folder, f"{name}.{kind}")
        if not path.parent.is_dir():
            with writing(folder):
                outputs.folder(str(path.parent)).mkdir(parents=True, exist_ok=True)
        files[recording] = outputs.file(str(path), subtitles.KINDS[kind])
    return files


def _subtitle_name(recording: Utterance, data: Sequence[str]) -> str:
    """Names a whole file by its place within a folder of the data, and anything else by its ID."""
    audio = recording.audio
    is_whole_file = not (audio.start or audio.duration) and audio.offset is None
    if is_whole_file:
        for path in data:
            folder = Path(path).absolute()
            if Path(audio.path).is_relative_to(folder) and folder.is_dir():
                inner = Path(audio.path).relative_to(folder)
                if ".." not in inner.parts:
                    return str(inner.with_suffix(""))
    return _id_as_name(recording.id)


def _id_as_name(utterance_id: str) -> str:
    """Makes a file's name of an ID. Its slashes become folders, unless those could lead out of the output's."""
    parts = utterance_id.split("/")
    if {"", ".", ".."}.intersection(parts):
        parts = [utterance_id]
    return "/".join("".join(map(_safe_in_a_name, part)) for part in parts)


def _safe_in_a_name(character: str) -> str:
    if character.isprintable() and character not in "/\\%":
        return character
    return quote(character, "")


@dataclass(frozen=True)
class EvaluationOutputs:
    """What an evaluation writes, besides returning its result."""

    hypotheses: str | None = None
    alignments: str | None = None
    save_decoding: bool = False  # makes the decoding settings the model folder's defaults


class _CheckedOutputs(NamedTuple):
    outputs: Outputs
    hypotheses: OutputFile | None
    alignments: OutputFile | None


def check_evaluation(
    model: str, data: Sequence[str], decoding: DecodingOptions, written: EvaluationOutputs
) -> _CheckedOutputs:
    """Refuses a model or data that are missing, and outputs that cannot be written, without opening the model."""
    if not data:
        raise UserError("There are no data to evaluate on. Name a manifest or a folder.")
    require_data(data)
    outputs = Outputs(data, [model, *decoding.files])
    hypotheses = None
    if written.hypotheses is not None:
        hypotheses = outputs.file(written.hypotheses, TRANSCRIPTS)
    alignments = None
    if written.alignments is not None:
        alignments = outputs.file(written.alignments, results.ALIGNMENTS)
    folder = Path(find_model(model))
    if written.save_decoding:
        _require_own_folder(folder)
    return _CheckedOutputs(outputs, hypotheses, alignments)


def evaluate(
    model: ModelChoice,
    data: Sequence[str],
    reading: ReadOptions,
    decoding: DecodingOptions,
    written: EvaluationOutputs,
    normaliser: str | None = None,
    groups: Sequence[str] = ("corpus", "speaker"),
    ranks: Ranks | None = None,
    by: Sequence[str] = (),
) -> results.Result:
    """Transcribes the data and scores them: as a whole, for each member of `groups`, and by the columns in `by`.

    With `ranks`, all of them must call it. They share the work, and the main one writes the outputs.
    """
    named = None if normaliser is None else named_normaliser(normaliser)
    files = check_evaluation(model.name, data, decoding, written)
    opened = open_for_decoding(model)
    transcriber = opened.transcriber(decoding.settings)
    corpora = [open_corpus(path, replace(reading, use="test")) for path in dict.fromkeys(data)]
    require_unread(files.outputs, corpora)
    keep_apart(corpora)
    normalise = named or opened.metadata.text
    normalise = normalise.assuming(opened.text_language(transcriber))
    corpora = [transcribed_part(corpus, normalise) for corpus in corpora]
    require_columns(by, corpora)

    started = time.perf_counter()
    transcribed = []
    pairs = []
    for corpus in corpora:
        transcripts = opened.transcribe_corpus(corpus, transcriber, opened.batching(decoding, ranks))
        if ranks:
            transcripts = {row: each for part in ranks.gather(transcripts) for row, each in part.items()}
        transcribed.append(TranscribedCorpus(corpus, transcripts))
        pairs += transcribed[-1].pairs(normalise)
    speed = sum(each.seconds for each in transcribed) / (time.perf_counter() - started)

    metric = opened.metadata.training.get("settings", {}).get("checkpoint.metric", "auto")
    result = results.score(pairs, name_of(normalise), groups, metric, groups_by(by, corpora))
    result["decoding"] = asdict(transcriber.config)
    result["audio_seconds_per_second"] = round(speed, 1)
    delays = [delay for each in transcribed for found in each.transcripts.values() for delay in found.delays]
    if delays:
        result["word_delay"] = {"median": float(np.median(delays)), "p95": float(np.percentile(delays, 95))}
    if transcriber.config.hotwords:
        result["hotwords"] = score_hotwords(pairs, transcriber.config.hotwords, normalise)
    if ranks and not ranks.is_main:
        return result
    if files.hypotheses:
        files.hypotheses.write(line for each in transcribed for line in each.lines())
    if files.alignments:
        files.alignments.write(results.alignment_lines(pairs))
    if written.save_decoding:
        _save_decoding(opened.folder, transcriber.config)
    return result


def _require_own_folder(folder: Path) -> None:
    if not (folder / METADATA).exists() or (folder.parent / META).exists():
        raise UserError(
            "--save-decoding changes a model folder, such as a run's final/; not a checkpoint or hub model."
        )
    if not os.access(folder, os.W_OK):
        raise UserError(f"--save-decoding cannot write to {folder}, which is read-only. Copy it, and name the copy.")


def _save_decoding(folder: Path, config: DecodingConfig) -> None:
    if config.lm:
        name = _SAVED_LM if config.has_lexicon else token_lm.LM
        with OutputFile(folder / name, ARPA).staged() as staged:
            shutil.copyfile(config.lm, staged)
        config = replace(config, lm=name)
        logger.info("%s now holds a copy of the language model, from which its text can be read.", folder)
    for unused in folder.glob("lm.*"):
        if unused.name != config.lm:
            logger.warning("%s is no longer used. Its text can be read from it, so remove it before you share.", unused)
    write_decoding(folder, asdict(config))
    logger.info("These are now the decoding settings of %s.", folder)
