"""Indexing, first batch, mid-epoch restore, padding and memory on a large made-up corpus, beside Lhotse's sampler.

python benchmarks/data_scale.py FOLDER --utterances 1000000 [--lhotse] [--parquet]

The utterances are segments of one recording, with lengths like LibriSpeech's. With --parquet they are FLAC files of
silence, held in row groups of 100. Each measurement runs in a new process, and its clock starts after the imports.
"""

import argparse
import io
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from asr_train.config.job import Command, training_job
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import Topology
from asr_train.data.sampling.sampler import Position
from asr_train.engine.config import EngineSetup
from asr_train.engine.memory import peak_bytes
from asr_train.engine.ranks import Ranks
from asr_train.run.build import build_run

BATCH_SECONDS, PARQUET_ROWS = 200, 2000


def segments(count: int) -> Iterator[tuple[int, float, float]]:
    draw = np.random.default_rng(0)
    long = draw.random(count) < 0.75
    seconds = np.where(long, draw.normal(14.3, 1.3, count).clip(10, 20), draw.uniform(1.5, 13, count)).round(2)
    return zip(range(count), draw.uniform(0, 40, count).round(2).tolist(), seconds.tolist(), strict=True)


def write_corpus(folder: Path, count: int) -> Path:
    manifest = folder / f"{count}.jsonl"
    if not (folder / "a.wav").exists():
        soundfile.write(folder / "a.wav", np.random.default_rng(0).normal(0, 0.1, 60 * 16000), 16000)
    if not manifest.exists():
        row = '{{"id":"u{0}","audio":"a.wav","start":{1},"duration":{2},"text":"this is utterance {0}"}}\n'
        with manifest.with_suffix(".partial").open("w") as file:
            file.writelines(row.format(*segment) for segment in segments(count))
        manifest.with_suffix(".partial").rename(manifest)
    return manifest


def write_parquet(folder: Path, count: int) -> Path:
    @cache
    def silence(seconds: float) -> bytes:
        soundfile.write(encoded := io.BytesIO(), np.zeros(round(seconds * 16000), np.int16), 16000, format="FLAC")
        return encoded.getvalue()

    rows = (
        {"audio": {"bytes": silence(seconds), "path": f"u{number}.flac"}, "text": f"this is utterance {number}"}
        for number, _, seconds in segments(count)
    )
    (corpus := folder / f"{count}-parquet").mkdir(exist_ok=True)
    for number, part in enumerate(iter(lambda: list(islice(rows, PARQUET_ROWS)), [])):
        if not (path := corpus / f"{number:05d}.parquet").exists():
            pq.write_table(pa.Table.from_pylist(part), path, row_group_size=100)
    return corpus


def ours(manifest: Path, task: str) -> dict[str, Any]:
    """Everything that training does with data before its first step, and building a tiny model."""
    settings = [f"data.train={manifest}", f"data.cache_dir={manifest.parent}/cache", f"data.reindex={task == 'index'}"]
    config = training_job(
        Command(["+exp=tiny", *settings, f"data.step_seconds={BATCH_SECONDS}", "resume=never"])
    ).config
    ranks = Ranks(cpu=True)
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    sampler = build_run(config, EngineSetup(config, "fp32", 0, 1), None, ranks).sampler
    middle = len(sampler.plan(3)) // 2 if task == "restore" else 0
    with loading(sampler.requests(Position(0, 3 if middle else 0, middle), Topology())) as steps:
        next(steps)
    result = {f"{task}: seconds": time.perf_counter() - started}
    if task == "first batch":
        count = len(sampler.corpora[0])
        result["resident bytes an utterance"] = (psutil.Process().memory_info().rss - before) / count
        result["peak bytes an utterance"] = (peak_bytes(ranks.device) - before) / count
        return result | plan_quality(sampler.plan) | worker_growth(sampler.requests(Position(), Topology()))
    return result


def plan_quality(plan_of: Callable[[int], Any]) -> dict[str, float]:
    first, second = plan_of(0), plan_of(1)
    starts = np.sort(first.bounds[:, 0])
    samples = first.draws["samples"].astype(np.int64)
    padded = (np.maximum.reduceat(samples, starts) * np.diff(starts, append=len(samples))).sum()
    step_of_row = np.empty(len(samples), np.int64)
    step_of_row[second.draws["row"]] = np.sort(second.bounds[:, 0]).searchsorted(np.arange(len(samples)), "right")
    pairs = [pair for step in range(2000) for pair in pairwise(step_of_row[first.step(step)[0]["row"]])]
    return {
        "padding, %": 100 * (1 - samples.sum() / padded),
        "batch neighbours together again next epoch, %": 100 * np.mean([one == other for one, other in pairs]),
    }


def worker_growth(requests: Iterator[Any]) -> dict[str, float]:
    sizes = []
    with loading(requests, workers=4) as steps:
        for _ in range(3):
            for _ in islice(steps, 50):
                pass
            sizes.append(np.mean([worker.memory_full_info().uss for worker in psutil.Process().children()]) / 1e6)
    return {f"private MB a worker after {50 * (place + 1)} batches": size for place, size in enumerate(sizes)}


def theirs(folder: Path, count: int) -> dict[str, float]:
    import lhotse.dataset

    path = folder / f"{count}-cuts.jsonl"
    recording = lhotse.Recording.from_file(folder / "a.wav").to_dict()
    with path.open("w") as file:
        for number, start, seconds in segments(count):
            span = {"id": f"u{number}", "start": start, "duration": seconds, "channel": 0}
            text = span | {"start": 0, "recording_id": "a", "text": f"this is utterance {number}"}
            file.write(json.dumps(span | {"supervisions": [text], "recording": recording, "type": "MonoCut"}) + "\n")

    def sampler() -> Any:
        cuts = lhotse.load_manifest_lazy(path)
        return lhotse.dataset.DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, shuffle=True, num_buckets=30)

    started, first = time.perf_counter(), sampler()
    result, seen, seconds, padded = {}, 0, 0.0, 0.0
    for batch in first:
        result.setdefault("Lhotse, first batch: seconds", time.perf_counter() - started)
        lengths = [cut.duration for cut in batch]
        seen, seconds, padded = seen + len(lengths), seconds + sum(lengths), padded + len(lengths) * max(lengths)
        if seen >= count // 2:
            break
    started, second = time.perf_counter(), sampler()
    second.load_state_dict(first.state_dict())
    next(iter(second))
    return result | {
        "Lhotse, restore: seconds": time.perf_counter() - started,
        "Lhotse, padding, %": 100 * (1 - seconds / padded),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--utterances", type=int, default=1_000_000)
    parser.add_argument("--tasks", nargs="*", default=["index", "first batch", "restore"])
    parser.add_argument("--lhotse", action="store_true")
    parser.add_argument("--parquet", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    manifest = write_corpus(options.folder, options.utterances)
    if options.parquet:
        manifest = write_parquet(options.folder, options.utterances)
    jobs: list[tuple[Any, ...]] = [(ours, manifest, task) for task in options.tasks]
    for job in jobs + [(theirs, options.folder, options.utterances)] * options.lhotse:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), multiprocessing.set_start_method, ("fork", True)
        ) as pool:
            for name, value in pool.submit(*job).result().items():
                print(f"{name}: {value:.2f}", flush=True)


if __name__ == "__main__":
    main()
