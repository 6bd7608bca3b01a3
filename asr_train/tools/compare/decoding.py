"""Gets a decoder's transcripts from the cache, after a process of its own has added those that were missing.

So one model at a time is in memory, and what that process takes is the model's own need.
"""

import codecs
import logging
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asr_train.audio import reading
from asr_train.core.errors import UserError, counted, some
from asr_train.core.signals import LAUNCHER
from asr_train.core.terminal import RELAYED_TO_SCREEN, audio_progress, shows_progress
from asr_train.core.utterance import AudioRef, Problem
from asr_train.data.corpus import Corpus, warn_of
from asr_train.data.index.table import Index
from asr_train.export.runtimes import RunningExport
from asr_train.storage.files import locked
from asr_train.storage.retries import RetryPolicy
from asr_train.tools.compare.cache import ClipKeys, Entry, TranscriptCache
from asr_train.tools.compare.systems import Decoder

logger = logging.getLogger(__name__)

# Facts that are for the comparison, and not for its results.
LANGUAGE = "language"
OWN_CODE = "own_code"  # whether the model runs a user's code, of whose edits the cache cannot know

_WORKER = "asr_train.cli.compare_worker"
_JOB = "job"
_MISTAKE = "mistake"


class _Set(NamedTuple):
    """A corpus as one process hands it to another."""

    name: str
    index_folder: Path
    chosen: np.ndarray
    keys: ClipKeys
    needed: list[int]  # the rows that the cache lacks


def transcripts_of(
    decoder: Decoder, corpora: Sequence[Corpus], all_keys: Sequence[ClipKeys], fresh: bool = False
) -> tuple[dict[str, Any], list[dict[int, Entry]]]:
    """The decoder's facts, and for each corpus its entries by row. A clip that cannot be read has none."""
    cache = TranscriptCache(decoder.key)
    with locked(cache.lock):
        facts, found = cache.read(all_keys)
        if fresh or facts.get(OWN_CODE):
            cache.clear()
            facts, found = cache.read(all_keys)
        sets = []
        for corpus, keys, entries in zip(corpora, all_keys, found, strict=True):
            needed = [row for row in keys.own if row not in entries]
            if needed:
                sets.append(_Set(corpus.name, corpus.index.folder, corpus.chosen, keys, needed))
        if not sets:
            return facts, found
        new = sum(len(each.needed) for each in sets)
        kept = sum(map(len, found))
        logger.info("%s: decoding %s%s.", decoder.name, counted(new, "clip"), f"; {kept:,} are cached" if kept else "")
        _run_worker(decoder, cache, sets)
        return cache.read(all_keys)


def _run_worker(decoder: Decoder, cache: TranscriptCache, sets: list[_Set]) -> None:
    """Its messages are passed on to `sys.stderr`, which is where a notebook looks."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment[LAUNCHER] = str(os.getpid())
    if shows_progress():
        environment[RELAYED_TO_SCREEN] = "1"
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, _JOB).write_bytes(pickle.dumps((decoder, cache, sets)))
        command = [sys.executable, "-P", "-m", _WORKER, scratch]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, bufsize=0, env=environment, **pipes) as worker:  # type: ignore[call-overload]
            try:
                for piece in iter(partial(worker.stdout.read, 1 << 16), b""):
                    print(decode(piece), end="", file=sys.stderr, flush=True)
            except BaseException:
                worker.kill()
                raise
        if Path(scratch, _MISTAKE).exists():
            raise UserError(f"{decoder.name}: {Path(scratch, _MISTAKE).read_text()}")
    if worker.returncode:
        raise UserError(
            f"Decoding with {decoder.name} ended with status {worker.returncode}. If no cause is shown above, memory "
            "may have run out: try a lower --batch-seconds. What was done is kept."
        )


def work(scratch: Path) -> None:
    """Is the process that `_run_worker` starts."""
    decoder, cache, sets = pickle.loads((scratch / _JOB).read_bytes())
    try:
        runner = _Export(decoder) if decoder.export_format else _OurModel(decoder)
        cache.add_facts(runner.facts())
        for each in sets:
            _decode_set(runner, cache, each)
    except UserError as error:
        (scratch / _MISTAKE).write_text(str(error), errors="backslashreplace")


def _decode_set(runner: "_Export | _OurModel", cache: TranscriptCache, job: _Set) -> None:
    corpus = Corpus(job.name, Index(job.index_folder), job.chosen)
    needed = np.zeros(len(corpus.index), bool)
    needed[job.needed] = True
    keys = job.keys.in_corpus
    if not runner.depends_on_other_clips(corpus):
        keys = job.keys.own
        corpus = replace(corpus, chosen=needed)
    started = time.perf_counter()
    for texts in runner.transcribe(corpus, needed):
        samples = {row: int(corpus.index.samples[row]) for row in texts}
        if samples:
            pace = (time.perf_counter() - started) / sum(samples.values())
            memory = runner.peak_bytes()
            cache.add((keys[row], Entry(text, pace * samples[row], memory)) for row, text in texts.items())
            started = time.perf_counter()


class _OurModel:
    def __init__(self, decoder: Decoder) -> None:
        from asr_train.inference.transcribing import open_for_decoding  # an export needs no torch

        self.opened = open_for_decoding(decoder.model)
        self.transcriber = self.opened.transcriber(decoder.options.settings)
        self.batching = self.opened.batching(decoder.options)

    def facts(self) -> dict[str, Any]:
        from asr_train.models.families import BUILT_IN

        return {
            LANGUAGE: self.opened.text_language(self.transcriber),
            OWN_CODE: self.opened.metadata.model["family"] not in BUILT_IN,
            "decoding": asdict(self.transcriber.config),
            "device": self.opened.device.type,
            "size_bytes": sum(weight.nbytes for weight in self.opened.model.parameters()),
        }

    def depends_on_other_clips(self, corpus: Corpus) -> bool:
        from asr_train.inference.languages import must_detect

        named = self.transcriber.language
        return any(must_detect(self.transcriber.model, named or each) for each in corpus.index.meta["languages"])

    def transcribe(self, corpus: Corpus, needed: np.ndarray) -> Iterator[dict[int, str]]:
        for batch in self.opened.transcribe_batches(corpus, self.transcriber, self.batching, needed):
            yield {row: transcript.text for row, transcript in batch.items()}

    def peak_bytes(self) -> int:
        from asr_train.engine.memory import peak_bytes

        if self.opened.device.type == "cuda":
            return peak_bytes(self.opened.device)
        return _peak_resident_bytes()


class _Export:
    def __init__(self, decoder: Decoder) -> None:
        self.folder = Path(decoder.model.name)
        self.export = RunningExport(self.folder, decoder.options.settings.get("language"))

    def facts(self) -> dict[str, Any]:
        size = sum(file.stat().st_size for file in self.folder.glob("*") if file.is_file())
        decoding = {key: self.export.decoding[key] for key in ("method", "beam")}
        return {"decoding": decoding, "device": "cpu", "size_bytes": size}

    def depends_on_other_clips(self, corpus: Corpus) -> bool:
        return False

    def transcribe(self, corpus: Corpus, needed: np.ndarray) -> Iterator[dict[int, str]]:
        unreadable: list[Problem] = []
        instructed = [each.id for each in corpus.index if each.prompt or each.task not in (None, "transcribe")]
        if instructed:
            logger.warning("%s is given no row's prompt or task, as in %s.", self.folder, some(instructed))
        with audio_progress(corpus.seconds) as advance:
            for row in corpus.rows.tolist():
                utterance = corpus.index[row]
                samples = int(corpus.index.samples[row])
                try:
                    yield {row: self.export.transcribe(partial(_read, utterance.audio), samples, utterance.language)}
                except reading.AudioError as error:
                    unreadable.append(error.as_problem(utterance.id))
                advance(samples)
        warn_of(corpus.name, unreadable, "not transcribed for ")

    def peak_bytes(self) -> int:
        return _peak_resident_bytes()


def _read(audio: AudioRef, start: int, count: int) -> np.ndarray:
    return RetryPolicy().until_available(partial(reading.load_part, audio, start, count))


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():  # macOS
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `getrusage` would start from the size of the process that started this one.
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
