"""Builds an index: measures every clip, and notes what is wrong with it."""

import hashlib
import logging
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from asr_train.audio import reading
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.terminal import shows_progress
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem, Reason, Utterance
from asr_train.data.formats.source import Durations
from asr_train.data.index.content import doubts_of_language, doubts_of_parts, problems_of_text
from asr_train.data.index.provenance import provenance
from asr_train.data.index.stamps import LOCAL_STAMPS, REMOTE_STAMPS, stamps_line
from asr_train.data.index.table import (
    COLUMNS,
    META,
    PROBLEMS,
    RECORDS,
    Index,
    encode_problem,
    encode_record,
    fingerprint_of,
)
from asr_train.data.index.wordless import is_wordless, may_hold_speech
from asr_train.data.loading.workers import map_chunks
from asr_train.data.naming import repeat_numbers
from asr_train.storage import containers
from asr_train.storage.files import file_stamp
from asr_train.storage.pieces import block_id
from asr_train.storage.prefetch import in_one_pass
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.store_view import StoreView
from asr_train.storage.writing import write_json

logger = logging.getLogger(__name__)

SHORTEST_SAMPLES = 400  # one frame of features
MOST_CHARACTERS_PER_SECOND = 40  # fast speech has about 25

_PARQUET_SHARD_BYTES = 1 << 27
_ROUNDING_SAMPLES = 16  # times in milliseconds may make two segments overlap by this much
_CHUNK_ROWS = 512
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 1000
_REPORT_SECONDS = 30
_PADDED_SHARE = 0.7


class Measured(NamedTuple):
    samples: int  # at 16 kHz
    content: int = 0  # a hash of the clip's audio, if that was read
    file_hash: int = 0  # and of its whole recording


class _File(NamedTuple):
    recording: reading.Recording
    sampled_hash: int  # of its size and three pieces, so that a large corpus is not read whole; checkpoints record it
    telling_hash: int  # the same, or of all its bytes if those pieces are only padding


class _Row(NamedTuple):
    utterance: Utterance
    gap: int  # as in the index's column
    stated_samples: int  # 0 if the audio is to be measured


class _Chunk(NamedTuple):
    """Some rows as the index stores them."""

    records: bytes
    values: np.ndarray  # [rows, columns]; the first column has each record's length
    problems: list[tuple[int, Problem]]  # each with its row within the chunk
    stamps: bytes  # a line of those of the local files that were read


def build_index(
    utterances: Iterable[Utterance], folder: Path, name: str, view: StoreView, durations: Durations = "measured"
) -> dict[str, Any]:
    """Writes the index's files into `folder`, and returns its metadata."""
    _inspect_file.cache_clear()
    languages = set()
    tasks = set()
    in_groups = set()
    in_stores = set()
    samples: dict[str, list[str]] = defaultdict(list)  # of the transcripts, by language

    def noting_labels(utterance: Utterance) -> Utterance:
        languages.add(utterance.language)
        tasks.add(utterance.task)
        in_groups.add(bool(utterance.audio.column or utterance.audio.member))
        in_stores.add(bool(utterance.audio.remote))
        is_a_transcript = utterance.task in (None, "transcribe")
        if utterance.language and utterance.text and is_a_transcript:
            sample = samples[utterance.language]
            if len(sample) < _SAMPLE_ROWS:
                sample.append(utterance.text[:_SAMPLE_CHARACTERS])
        return utterance

    stamped = _noting_remote_stamps(map(noting_labels, utterances), durations, view, folder)
    chunks = map_chunks(partial(_measure, durations), _with_gaps(stamped), _CHUNK_ROWS)
    if not _write_chunks(chunks, folder, name):
        raise UserError(f"{name} holds no utterances.")
    write_json(folder / META, {})
    index = Index(folder)
    _number_shared_ids(index)
    return {
        "fingerprint": fingerprint_of(index.columns),
        "languages": sorted(languages, key=str),
        "tasks": sorted(tasks, key=str),
        "is_read_in_groups": any(in_groups),
        "is_remote": any(in_stores),
        "doubts": [*doubts_of_parts(index), *doubts_of_language(samples)],
    }


@containers.in_order()
def any_is_usable(clips: Iterable[AudioRef]) -> bool:
    """Whether any of the clips that an index found unusable can be read now, as it may without a change to its file."""
    _inspect_file.cache_clear()
    for audio in clips:
        with suppress(reading.AudioError):
            _measure_part_or_whole(audio)
            return True
    return False


def _write_chunks(chunks: Iterable[_Chunk], folder: Path, name: str) -> int:
    """Writes the records, problems and columns, and returns the number of rows."""
    count = 0
    written = 0
    reported = time.monotonic()
    with ExitStack() as stack:
        records = stack.enter_context((folder / RECORDS).open("wb"))
        problems = stack.enter_context((folder / PROBLEMS).open("w"))
        stamps = stack.enter_context((folder / LOCAL_STAMPS).open("wb"))
        files = [stack.enter_context((folder / f"{column}.bin").open("wb")) for column in COLUMNS]
        bar = stack.enter_context(
            tqdm(desc=f"Indexing {Path(name).name}", unit=" utterances", disable=not shows_progress(), delay=1)
        )
        for chunk in chunks:
            chunk.values[:, 0] = written + chunk.values[:, 0].cumsum()  # where each record ends
            written += records.write(chunk.records)
            for file, kind, column in zip(files, COLUMNS.values(), chunk.values.T, strict=True):
                file.write(column.astype(kind).tobytes())
            problems.writelines(encode_problem(count + row, problem) for row, problem in chunk.problems)
            stamps.write(chunk.stamps)
            count += len(chunk.values)
            bar.update(len(chunk.values))
            if bar.disable and time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                logger.info("Indexing %s: %d utterances so far", name, count)
    return count


def _number_shared_ids(index: Index) -> None:
    """Numbers the rows that repeat an ID, and notes those that repeat its audio and labels too."""
    columns = index.columns
    hashes, group_of_row, counts = np.unique(columns["id"], return_inverse=True, return_counts=True)
    rows = np.flatnonzero(counts[group_of_row] > 1).tolist()
    if not rows:
        return

    def is_given(name: str) -> bool:
        wanted = derive_seed(name)
        return bool(hashes[min(int(hashes.searchsorted(wanted)), len(hashes) - 1)] == wanted)

    numbers = np.memmap(index.folder / "repeat.bin", COLUMNS["repeat"], "r+")
    numbers[rows] = list(repeat_numbers((index.as_given(row).id for row in rows), is_given))
    numbers.flush()
    seen = set()
    with (index.folder / PROBLEMS).open("a") as problems:
        for row in rows:
            audio = int(columns["content"][row]) or index[row].audio
            clip = (int(columns["id"][row]), audio, int(columns["label"][row]))
            if clip in seen:
                problems.write(encode_problem(row, Problem(index[row].id, Reason.LISTED_TWICE)))
            seen.add(clip)


def _noting_remote_stamps(
    utterances: Iterator[Utterance], durations: Durations, view: StoreView, folder: Path
) -> Iterator[Utterance]:
    """Passes the utterances on, once it has written the stamps of the remote files that will be read for them."""
    with (folder / REMOTE_STAMPS).open("wb") as file:
        while chunk := list(islice(utterances, _CHUNK_ROWS)):
            remote = [each for each in chunk if each.audio.remote]
            urls = {each.audio.path for each in remote if _is_read(each, _stated_samples(each, durations))}
            file.write(stamps_line(view.stamps(urls)))
            yield from chunk


def _with_gaps(utterances: Iterable[Utterance]) -> Iterator[tuple[Utterance, int]]:
    """Each utterance with its gap. One process feeds all workers, so it does only this, and sends plain tuples."""
    before = AudioRef("")
    for utterance in utterances:
        yield utterance, gap_between(before, utterance.audio)
        before = utterance.audio


def gap_between(before: AudioRef, audio: AudioRef) -> int:
    """The samples between two segments, or -1 unless the first is an earlier segment of the same audio."""
    if not before.duration or not audio.duration:
        return -1
    if audio._replace(start=before.start, duration=before.duration) != before:
        return -1
    gap = round((audio.start - before.start - before.duration) * SAMPLE_RATE)
    if gap < -_ROUNDING_SAMPLES:
        return -1
    return min(max(gap, 0), 2**31 - 1)


def _stated_samples(utterance: Utterance, durations: Durations) -> int:
    """The length that the manifest states, or 0 if the audio is to be measured."""
    if durations == "measured" or (durations == "auto" and not utterance.audio.remote):
        return 0
    samples = round((utterance.audio.duration or utterance.stated_duration or 0) * SAMPLE_RATE)
    if SHORTEST_SAMPLES <= samples < 2**31:
        return samples
    return 0


def _audio_to_read(row: _Row) -> AudioRef | None:
    if _is_read(row.utterance, row.stated_samples):
        return row.utterance.audio
    return None


def _is_read(utterance: Utterance, stated_samples: int) -> bool:
    """Whether indexing reads the row's audio."""
    return not stated_samples or is_wordless(utterance.text)


@containers.in_order()
def _measure(durations: Durations, with_gaps: list[tuple[Utterance, int]]) -> _Chunk:
    rows = [_Row(utterance, gap, _stated_samples(utterance, durations)) for utterance, gap in with_gaps]
    records = []
    values = []
    problems = []
    stamps: dict[str, int] = {}
    for number, (utterance, gap, samples) in enumerate(in_one_pass(rows, _audio_to_read)):
        audio = utterance.audio
        if _is_read(utterance, samples) and not (audio.remote or audio.command or audio.path in stamps):
            stamps[audio.path] = file_stamp(audio.path)  # first, so that a later change shows
        measured = Measured(samples)
        if samples:
            utterance = utterance._replace(audio=audio._replace(is_unmeasured=True))
        else:
            try:
                measured, is_cut = RetryPolicy().through_disk_faults(partial(_measure_part_or_whole, audio))
                if is_cut:
                    detail = f"its file is as long as the part from {audio.start:g} s, so all of it is used"
                    problems.append((number, Problem(utterance.id, Reason.ALREADY_CUT, detail, unusable=False)))
                    audio = audio._replace(start=0.0, duration=None)
                    utterance = utterance._replace(audio=audio)
            except reading.AudioError as error:
                problems.append((number, error.as_problem(utterance.id)))
        is_untranscribed = utterance.text is None
        if measured.samples and is_wordless(utterance.text):
            is_untranscribed = may_hold_speech(audio, measured.samples)
            if not is_untranscribed:
                detail = "no speech is heard in it, so it stands for silence"
                problems.append((number, Problem(utterance.id, Reason.EMPTY_TRANSCRIPT, detail, unusable=False)))
        problems += [(number, problem) for problem in _problems_of_row(utterance, measured.samples / SAMPLE_RATE)]
        record = encode_record(utterance)
        records.append(record)
        values.append(row_values(utterance, len(record), measured, gap, is_untranscribed))
    return _Chunk(b"".join(records), np.array(values, np.int64), problems, stamps_line(stamps))


def row_values(
    utterance: Utterance, record_bytes: int, measured: Measured, gap: int, is_untranscribed: bool
) -> tuple[int, ...]:
    """One row's values, in the order of COLUMNS."""
    kind = (utterance.language, utterance.task, utterance.model_labelled)
    return (
        record_bytes,
        measured.samples,
        _shard_of(utterance.audio),
        derive_seed(utterance.id),
        derive_seed(utterance.speaker) if utterance.speaker else 0,
        measured.content,
        _label_hash(utterance),
        zlib.crc32(ascii(kind).encode()),
        gap,
        block_id(utterance.audio),
        is_untranscribed,
        0,  # repeats are numbered once all IDs are known
        *provenance(utterance, measured.samples, measured.file_hash),
    )


def _shard_of(audio: AudioRef) -> int:
    """A hash of the shard that holds a clip, or 0 for a file of its own.

    A Parquet file is many shards, since the row groups of those that are being read must fit in a cache.
    """
    if audio.offset is None:
        return 0
    name = "/".join(audio.path.split("/")[-2:])
    if audio.column:
        name += f"#{audio.offset // _PARQUET_SHARD_BYTES}"
    return zlib.crc32(os.fsencode(name)) | 1


def _label_hash(utterance: Utterance) -> int:
    """A hash of a row's labels. Checkpoints record it, so an annotation that is not set must leave it unchanged."""
    labels: list[object] = [utterance.text, utterance.language, utterance.prompt, utterance.task]
    annotations = utterance.annotations
    if annotations:
        # The first two are hashed as a pair without their names, as in the checkpoints that exist.
        labels.append(annotations.pop("rejected", None))
        labels.append(annotations.pop("model_labelled", False))
        labels += annotations.items()
    return derive_seed(*labels)


def _measure_part_or_whole(audio: AudioRef) -> tuple[Measured, bool]:
    """Also tells whether the times only say where the clip was cut from: its file is just as long as they span."""
    file = _inspect_file(audio.whole())
    recording = file.recording
    is_as_long = abs(recording.frames / recording.rate - (audio.duration or -1)) < reading.DURATION_TOLERANCE / 2
    is_cut = is_as_long and audio.start > 2 * reading.DURATION_TOLERANCE and not audio.is_changed
    if is_cut:
        audio = audio._replace(start=0.0, duration=None)
    return _measure_clip(audio, file), is_cut


def _measure_clip(audio: AudioRef, file: _File) -> Measured:
    recording = file.recording
    first, frames = recording.span(audio)
    samples = round(frames * SAMPLE_RATE / round(recording.rate * audio.speed))
    if samples < SHORTEST_SAMPLES:
        raise reading.AudioError(
            Reason.AUDIO_TOO_SHORT, f"{audio.place}: {frames / recording.rate:.4f} s is under 0.025 s"
        )
    if samples >= 2**31:
        raise reading.AudioError(Reason.AUDIO_TOO_LONG, f"{audio.place} is over 37 hours. Give segments of it")
    channel = audio.channel if recording.channels > 1 else None
    content: list[object] = [file.sampled_hash, first, frames, channel]
    if audio.is_changed:
        content += [audio.speed, audio.gain]
    return Measured(samples, derive_seed(*content), file.telling_hash)


@lru_cache(maxsize=256)  # many segments share a recording
def _inspect_file(ref: AudioRef) -> _File:
    recording = reading.ruling_out_the_disk(partial(reading.measure, ref), ref)
    with reading.opened(ref) as file:
        length = file.seek(0, os.SEEK_END)
        pieces = []
        for quarter in (1, 2, 3):
            file.seek(length * quarter // 4)
            pieces.append(file.read(2048))
        sampled_hash = derive_seed(length, [zlib.crc32(piece) for piece in pieces])
        if not all(map(_is_padding, pieces)):
            return _File(recording, sampled_hash, sampled_hash)
        file.seek(0)
        return _File(recording, sampled_hash, derive_seed(hashlib.file_digest(file, "sha1").hexdigest()))  # type: ignore[call-overload]


def _is_padding(piece: bytes) -> bool:
    """Whether most bytes have one value, as in digital silence. Clips that are padded to one length share those."""
    return bool(np.bincount(np.frombuffer(piece, np.uint8), minlength=1).max() > _PADDED_SHARE * len(piece))


def _problems_of_row(utterance: Utterance, seconds: float) -> Iterable[Problem]:
    text = utterance.text
    stated = utterance.stated_duration
    if text and seconds and len(text) > MOST_CHARACTERS_PER_SECOND * max(seconds, 0.5):
        detail = f"{len(text)} characters in {seconds:.2f} s"
        yield Problem(utterance.id, Reason.IMPLAUSIBLE_TRANSCRIPT, detail, unusable=False)
    yield from problems_of_text(utterance)
    if seconds and stated is not None and abs(stated - seconds) > reading.DURATION_TOLERANCE:
        detail = f"stated {stated:g} s, measured {seconds:.3f} s"
        yield Problem(utterance.id, Reason.FALSE_DURATION, detail, unusable=False)
