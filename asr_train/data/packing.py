"""Writes a corpus in our own formats: as a manifest, or as tar shards that WeNet and WebDataset read too."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from tqdm import tqdm

from asr_train.audio import reading
from asr_train.core.errors import UserError
from asr_train.core.seeds import permutation
from asr_train.core.utterance import ANNOTATIONS, SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.formats.native import PACK_INDEX, as_row
from asr_train.data.loading.workers import map_chunks
from asr_train.data.sampling.plan import Pool, shuffled_by_shard
from asr_train.storage.outputs import Kind
from asr_train.storage.prefetch import in_one_pass
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.writing import new_folder

MANIFEST = Kind("a manifest", rb'\{"id": "[^\n]*", "audio": "[^\n]*", "start": ')
SHARD_LIST = "data.list"
_FIELDS_IN_JSON = ("id", "speaker", "language", "prompt", "task", *ANNOTATIONS)
_COPIED = {  # the suffixes that WeNet takes for audio, each with how such a file starts
    ".wav": rb"RIFF....WAVE",
    ".flac": rb"fLaC",
    ".mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    ".opus": rb"OggS.*OpusHead",
    ".ogg": rb"OggS",
    ".m4a": rb"....ftypM4A",
}


def manifest_lines(corpus: Corpus) -> Iterator[str]:
    """The corpus as our JSON lines, with the lengths that the index has."""
    for row in corpus.rows.tolist():
        utterance = corpus.index[row]
        samples = int(corpus.index.samples[row])
        length = samples / SAMPLE_RATE if samples else utterance.audio.duration
        yield json.dumps(as_row(utterance, length), ensure_ascii=False) + "\n"


def pack_corpus(corpus: Corpus, out: Path, shard_size: int) -> int:
    """Writes the shards, with an index that keeps the corpus's order, and returns their number.

    Rows go to shards at random, so that any few shards are a fair sample.
    """
    rows = corpus.rows
    index = corpus.index
    shard_of = _turns(corpus) // shard_size
    members = np.split(rows[np.argsort(shard_of, kind="stable")], range(shard_size, len(rows), shard_size))
    jobs = ((number, [index[row] for row in chosen.tolist()]) for number, chosen in enumerate(members))
    places = np.zeros((len(index), 2), np.int64)
    with new_folder(out) as folder:
        written = map_chunks(partial(_write_shard, folder), jobs, 1)
        for chosen, found in zip(tqdm(members, "Packing", disable=None, delay=1), written, strict=True):
            places[chosen] = found
        with (folder / PACK_INDEX).open("w", encoding="utf-8") as file:
            for row, shard in zip(rows.tolist(), shard_of.tolist(), strict=True):
                offset, size = places[row].tolist()
                packed = index[row]._replace(audio=AudioRef(_shard_name(shard), offset=offset, size=size))
                entry = as_row(packed, int(index.samples[row]) / SAMPLE_RATE)
                del entry["start"]  # each member is a whole clip
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
        shards = "".join(f"{out / _shard_name(number)}\n" for number in range(len(members)))
        (folder / SHARD_LIST).write_text(shards, encoding="utf-8", errors="surrogateescape")
    return len(members)


def _turns(corpus: Corpus) -> np.ndarray:
    """A random number for each row. What needs the block cache is read as in an epoch, which the cache is made for."""
    index = corpus.index
    if not index.uses_block_cache:
        return permutation(0, len(corpus))
    shards = np.where(index.columns["shard"], index.columns["shard"], index.columns["block"])
    pool = Pool(corpus.rows, index.samples, shards, len(corpus))
    return np.argsort(shuffled_by_shard(pool, 0, DataConfig.shard_window))


def _shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def _write_shard(folder: Path, jobs: list[tuple[int, list[Utterance]]]) -> list[tuple[int, int]]:
    """Writes one shard, and returns the offset and size of each utterance's audio in it."""
    ((number, utterances),) = jobs
    places = []
    with tarfile.open(folder / _shard_name(number), "w") as tar:

        def add(name: str, data: bytes) -> tuple[int, int]:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            offset = tar.offset + len(member.tobuf(tar.format, tar.encoding, tar.errors))
            tar.addfile(member, io.BytesIO(data))
            return offset, len(data)

        for utterance in in_one_pass(utterances, lambda each: each.audio):
            # WebDataset's key ends at the first dot and WeNet's at the last, and a slash would be a folder.
            key = re.sub(r"[%./\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", utterance.id)
            try:
                suffix, audio = RetryPolicy().through_disk_faults(partial(_encoded, utterance.audio))
            except (reading.AudioError, OSError) as error:
                raise UserError(f"Cannot pack {utterance.id}: {error}. Mend or remove it.") from error
            if utterance.text is not None:
                add(f"{key}.txt", utterance.text.encode())
            places.append(add(key + suffix, audio))
            extra = {name: getattr(utterance, name) for name in _FIELDS_IN_JSON}
            add(f"{key}.json", json.dumps(extra | (utterance.other_columns or {})).encode())
    return places


def _encoded(ref: AudioRef) -> tuple[str, bytes]:
    """A clip's suffix and bytes. A whole mono file is copied; anything else keeps the samples that training reads."""
    suffix = _suffix_of(ref)
    if suffix in _COPIED and not (ref.command or ref.is_changed):
        recording = reading.measure(ref)
        if recording.channels == 1 and recording.span(ref) == (0, recording.frames):
            with reading.open_bytes(ref) as file:
                return suffix, file.read()
    samples, rate = reading.read(ref)
    integers = (samples * 32768).clip(-32768, 32767).astype(np.int16)
    encoded = io.BytesIO()
    if np.array_equal(integers / 32768, samples):
        soundfile.write(encoded, integers, rate, format="FLAC")
        return ".flac", encoded.getvalue()
    soundfile.write(encoded, samples, rate, "FLOAT", format="WAV")
    return ".wav", encoded.getvalue()


def _suffix_of(ref: AudioRef) -> str:
    """The suffix of a clip's file. For a clip within a larger file, its first bytes tell."""
    if ref.offset is None:
        return Path(ref.path).suffix.lower()
    with reading.opened(ref) as file:
        head = file.read(64)
    return next((suffix for suffix, start in _COPIED.items() if re.match(start, head, re.DOTALL)), "")
