"""Builds an index: measures every clip, and notes what is wrong with it."""

import json
import logging
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from tqdm import tqdm

from asr_train.audio import reading
from asr_train.audio.faults import DURATION_TOLERANCE, ruling_out_the_disk
from asr_train.core.errors import UserError
from asr_train.core.problems import Problem, Reason
from asr_train.core.seeds import derive_seed
from asr_train.core.terminal import shows_progress
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.formats.source import Durations
from asr_train.data.index.table import COLUMNS, META, PROBLEMS, RECORDS, Index, encode_record, fingerprint_of
from asr_train.data.loading.parallel import map_chunks
from asr_train.data.retries import RetryPolicy
from asr_train.storage import parquet_cells
from asr_train.storage.files import file_stamp
from asr_train.storage.pieces import block_id
from asr_train.storage.prefetch import in_one_pass
from asr_train.storage.writing import write_json

logger = logging.getLogger(__name__)

SHORTEST_SAMPLES = 400  # one frame of features
MOST_CHARACTERS_PER_SECOND = 40  # fast speech has about 25

_PARQUET_SHARD_BYTES = 1 << 27
_ROUNDING_SAMPLES = 16  # times in milliseconds may make two segments overlap by this much
_REQUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)+"')
_Measured = tuple[bytes, np.ndarray, list[tuple[int, Problem]]]


def build_index(
    utterances: Iterable[Utterance], folder: Path, name: str, durations: Durations = "measured"
) -> dict[str, Any]:
    """Writes the index's files into `folder`, and returns its metadata."""
    _inspect_file.cache_clear()
    count = 0
    written = 0
    reported = time.monotonic()
    languages = set()
    tasks = set()
    in_groups = set()
    in_stores = set()

    def noting_labels(utterance: Utterance) -> Utterance:
        languages.add(utterance.language)
        tasks.add(utterance.task)
        in_groups.add(bool(utterance.audio.column or utterance.audio.member))
        in_stores.add(bool(utterance.audio.remote))
        return utterance

    with ExitStack() as stack:
        records = stack.enter_context((folder / RECORDS).open("wb"))
        problems = stack.enter_context((folder / PROBLEMS).open("w"))
        files = [stack.enter_context((folder / f"{column}.bin").open("wb")) for column in COLUMNS]
        bar = stack.enter_context(
            tqdm(desc=f"Indexing {Path(name).name}", unit=" utterances", disable=not shows_progress(), delay=1)
        )
        measure = partial(_measure, durations)
        for chunk, values, found in map_chunks(measure, _with_gaps(map(noting_labels, utterances)), 512):
            values[:, 0] = written + values[:, 0].cumsum()
            written += records.write(chunk)
            for file, kind, column in zip(files, COLUMNS.values(), values.T, strict=True):
                file.write(column.astype(kind).tobytes())
            _note(problems, ((count + row, problem) for row, problem in found))
            count += len(values)
            bar.update(len(values))
            if bar.disable and time.monotonic() > reported + 30:
                reported = time.monotonic()
                logger.info("Indexing %s: %d utterances so far", name, count)
    if not count:
        raise UserError(f"{name} holds no utterances.")
    write_json(folder / META, {})
    index = Index(folder)
    with (folder / PROBLEMS).open("a") as problems:
        _note(problems, ((row, Problem(index[row].id, Reason.DUPLICATE_ID)) for row in _repeats(index.columns["id"])))
    labels = {"languages": sorted(languages, key=str), "tasks": sorted(tasks, key=str)}
    places = {"is_read_in_groups": any(in_groups), "is_remote": any(in_stores)}
    return {"fingerprint": fingerprint_of(index.columns), **labels, **places}


@parquet_cells.in_order()
def any_is_usable(clips: Iterable[AudioRef]) -> bool:
    """For clips that an index found unusable. What stood in the way may have passed without a change to the file."""
    _inspect_file.cache_clear()
    for audio in clips:
        with suppress(reading.AudioError):
            return bool(_measure_clip(audio))
    return False


def _repeats(hashes: np.ndarray) -> list[int]:
    """The rows that repeat an earlier one."""
    order = np.argsort(hashes, kind="stable")
    return sorted(order[1:][np.diff(hashes[order]) == 0].tolist())


def _note(file: TextIO, problems: Iterable[tuple[int, Problem]]) -> None:
    file.writelines(json.dumps([row, *problem]) + "\n" for row, problem in problems)


def _with_gaps(utterances: Iterable[Utterance]) -> Iterator[tuple[Utterance, int]]:
    before = AudioRef("")
    for utterance in utterances:
        audio = utterance.audio
        gap = -1
        if (
            before.duration
            and audio.duration
            and audio._replace(start=before.start, duration=before.duration) == before
        ):
            gap = round((audio.start - before.start - before.duration) * SAMPLE_RATE)
            gap = -1 if gap < -_ROUNDING_SAMPLES else min(max(gap, 0), 2**31 - 1)
        yield utterance, gap
        before = audio


@parquet_cells.in_order()
def _measure(durations: Durations, utterances: list[tuple[Utterance, int]]) -> _Measured:
    records = []
    values = []
    problems = []
    rows = ((utterance, gap, _stated_samples(utterance, durations)) for utterance, gap in utterances)
    for row, (utterance, gap, stated) in enumerate(in_one_pass(rows, lambda each: None if each[2] else each[0].audio)):
        audio, stamp = utterance.audio, file_stamp(utterance.audio.path)  # first, so that a later change shows
        try:
            if stated:
                samples = stated
                content = 0
                utterance = utterance._replace(audio=audio._replace(is_unmeasured=True))
            else:
                samples, content = RetryPolicy().through_disk_faults(partial(_measure_clip, audio))
        except reading.AudioError as error:
            samples = content = 0
            problems.append((row, error.as_problem(utterance.id)))
        problems += [(row, problem) for problem in _problems_of_row(utterance, samples / SAMPLE_RATE)]
        records.append(encode_record(utterance))
        values.append((
            len(records[-1]),
            samples,
            _shard_of(audio),
            derive_seed(utterance.id),
            derive_seed(utterance.speaker) if utterance.speaker else 0,
            content,
            _label_hash(utterance),
            stamp,
            zlib.crc32(ascii((utterance.language, utterance.task, utterance.model_labelled)).encode()),
            gap,
            block_id(audio),
        ))  # fmt: skip
    return b"".join(records), np.array(values, np.int64), problems


def _shard_of(audio: AudioRef) -> int:
    """A Parquet file is many shards, since the row groups of those that are being read must fit in a cache."""
    if audio.offset is None:
        return 0
    part = f"#{audio.offset // _PARQUET_SHARD_BYTES}" if audio.column else ""
    return zlib.crc32(os.fsencode("/".join(audio.path.split("/")[-2:]) + part)) | 1


def _label_hash(utterance: Utterance) -> int:
    """Checkpoints record this hash, so an annotation that is not set must leave it unchanged."""
    labels: list[object] = [utterance.text, utterance.language, utterance.prompt, utterance.task]
    annotations = utterance.annotations
    if annotations:
        # The first two are hashed as a pair without their names, as in the checkpoints that exist.
        labels += [annotations.pop("rejected", None), annotations.pop("model_labelled", False), *annotations.items()]
    return derive_seed(*labels)


def _stated_samples(utterance: Utterance, durations: Durations) -> int:
    """0 if the audio is to be measured."""
    if durations == "measured" or (durations == "auto" and not utterance.audio.remote):
        return 0
    samples = round((utterance.audio.duration or utterance.stated_duration or 0) * SAMPLE_RATE)
    if SHORTEST_SAMPLES <= samples < 2**31:
        return samples
    return 0


def _measure_clip(audio: AudioRef) -> tuple[int, int]:
    recording, file_hash = _inspect_file(audio.whole())
    first, frames = recording.span(audio)
    samples = round(frames * SAMPLE_RATE / round(recording.rate * audio.speed))
    if samples < SHORTEST_SAMPLES:
        raise reading.AudioError(
            Reason.AUDIO_TOO_SHORT, f"{audio.place}: {frames / recording.rate:.4f} s is under 0.025 s"
        )
    if samples >= 2**31:
        raise reading.AudioError(Reason.AUDIO_TOO_LONG, f"{audio.place} is over 37 hours. Give segments of it")
    changes = (audio.speed, audio.gain) if audio.is_changed else ()
    return samples, derive_seed(file_hash, first, frames, audio.channel if recording.channels > 1 else None, *changes)


@lru_cache(maxsize=256)  # many segments share a recording
def _inspect_file(ref: AudioRef) -> tuple[reading.Recording, int]:
    """The hash covers the size and three pieces of the file, so that a large corpus need not be read whole."""
    recording = ruling_out_the_disk(partial(reading.measure, ref), ref)
    with reading.opened(ref) as file:
        length = file.seek(0, os.SEEK_END)
        pieces = []
        for quarter in (1, 2, 3):
            file.seek(length * quarter // 4)
            pieces.append(zlib.crc32(file.read(2048)))
    return recording, derive_seed(length, pieces)


def _problems_of_row(utterance: Utterance, seconds: float) -> Iterable[Problem]:
    text = utterance.text
    stated = utterance.stated_duration
    if text is None:
        yield Problem(utterance.id, Reason.NO_TRANSCRIPT)
    elif not text:
        yield Problem(utterance.id, Reason.EMPTY_TRANSCRIPT, unusable=False)
    elif seconds and len(text) > MOST_CHARACTERS_PER_SECOND * max(seconds, 0.5):
        yield Problem(utterance.id, Reason.IMPLAUSIBLE_TRANSCRIPT, f"{len(text)} characters in {seconds:.2f} s", False)
    if text and text[0] == '"' and _REQUOTED.fullmatch(text):
        yield Problem(
            utterance.id, Reason.DOUBLED_QUOTES, "a spreadsheet may have added them; they are read as text", False
        )
    if seconds and stated is not None and abs(stated - seconds) > DURATION_TOLERANCE:
        yield Problem(utterance.id, Reason.FALSE_DURATION, f"stated {stated:g} s, measured {seconds:.3f} s", False)
