"""From audio files to printed transcripts: all that the example programs do besides running their model."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile
import soxr

from asr_train.audio.channels import mixed
from asr_train.audio.levels import ReadSamples, audible, cut_at_pauses, read_after
from asr_train.audio.speech import parts_between_long_pauses, speech_parts
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.naming import distinct_names
from asr_train.search.spellings import Speller
from asr_train.text.scripts import join

DECODING = "decoding.json"  # in an export: how its model decodes

Decode = Callable[[np.ndarray], str]  # gives the text of mono samples at 16 kHz, as many as the model takes at once
ReadBlocks = Callable[[Path], Iterable[np.ndarray]]  # gives a file's audio in that form, a block at a time

_BLOCK_SECONDS = 10
_SHORTEST = SAMPLE_RATE // 40  # samples


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    return parser


def read_decoding(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / DECODING).read_bytes()))


def blocks_of(path: Path) -> Iterator[np.ndarray]:
    """Reads a file as mono samples at 16 kHz, a few seconds at a time."""
    with soundfile.SoundFile(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
        while True:
            block = file.read(_BLOCK_SECONDS * file.samplerate, "float32", always_2d=True)
            if not len(block):
                break
            mono = mixed(block, file.samplerate)
            if file.samplerate == SAMPLE_RATE:
                yield mono
            else:
                yield resampler.resample_chunk(mono)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def print_transcripts(
    paths: Sequence[Path], decode: Decode, decoding: dict[str, Any], read_blocks: ReadBlocks = blocks_of
) -> None:
    """Prints a line for each file. The status is 1 if one could not be read."""
    is_complete = True
    for path, name in zip(paths, distinct_names(list(map(str, paths))), strict=True):
        with tempfile.TemporaryFile() as scratch:  # so that memory does not grow with the recording
            try:
                total = _store(path, read_blocks, scratch)
            except OSError as error:
                print(f"Cannot read {path}: {error}", file=sys.stderr)
                is_complete = False
                continue
            text = transcribe(partial(_read_from_file, scratch), total, decode, decoding)
        print(f"{name}\t{text}", flush=True)
    if not is_complete:
        raise SystemExit(1)


def _store(path: Path, read_blocks: ReadBlocks, scratch: IO[bytes]) -> int:
    """Writes a file's samples into `scratch`, and returns their number."""
    if not path.exists() or path.is_dir():
        raise OSError("there is no such file. Name each audio file, and not a folder.")
    try:
        total = sum(scratch.write(block.astype(np.float32).tobytes()) for block in read_blocks(path)) // 4
    except soundfile.SoundFileError as error:
        raise OSError(f"{error} If it is audio, convert it to WAV or FLAC.") from error
    if total < _SHORTEST:
        raise OSError("it holds next to no audio.")
    return total


def transcribe(read: ReadSamples, total: int, decode: Decode, decoding: dict[str, Any]) -> str:
    """The text of a recording. The model is given only its speech, cut at pauses to a length that it takes."""
    longest = decoding["longest_samples"]
    if not decoding["detects_speech"]:
        parts = [(0, total)]
    elif total <= longest:
        parts = speech_parts(read(0, total))
    else:
        parts = parts_between_long_pauses(read, total)
    texts = []
    for start, end in parts:
        for samples in cut_at_pauses(partial(read_after, read, start), end - start, longest):
            if len(samples) >= _SHORTEST:
                texts.append(" ".join(decode(audible(samples)).split()))
    return Speller(decoding.get("spellings", {})).text(join(texts))


def _read_from_file(file: IO[bytes], start: int, count: int) -> np.ndarray:
    file.seek(4 * start)
    return np.frombuffer(file.read(4 * count), np.float32).copy()
