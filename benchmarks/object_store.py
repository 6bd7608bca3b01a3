"""Trains for an epoch from an S3 server and from disk, in four layouts, and prints what the store costs.

python benchmarks/object_store.py DATA OUT --port 8333

The server must listen on that port of 127.0.0.1, and take any credentials. Each request to it is delayed by 50 ms.
The corpus is ten copies of DATA. The cache, the sort pool and the window are scaled down with it, so that an epoch
does not fit in the cache.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import fsspec
from packed_data import SHARD_SIZE, write
from relay import Relay, s3_environment
from turns import ASR_TRAIN

from asr_train.data.config import CorpusConfig, DataConfig
from asr_train.data.index.cache import open_index
from asr_train.storage import block_cache

COPIES, DELAY, CACHE_GB, OUTAGE_SECONDS = 10, 0.05, 1, 45
LAYOUTS = {"Shards": "packed", "Shar": "shar", "Parquet": "parquet", "Single files": "clips/train.jsonl"}
SETTINGS = (
    *("+exp=tiny", "optim=adamw", "model.layers=1", "model.subsampling_channels=4"),  # so that it wants its audio fast
    *("data.step_seconds=60", "data.sort_pool=1024", "data.shard_window=8", "data.num_workers=1"),
    *("schedule=inverse_sqrt", "train.max_epoch=1", "train.estimate_time=false", "train.report=false", "device=cpu"),
)


def train(data: str, run: Path, interrupt: Relay | None = None) -> tuple[bytes, float, float]:
    """The final weights, the share of the time spent waiting for data, and the audio seconds for each second."""
    command = [*ASR_TRAIN, "train", *SETTINGS, f"data.train={data}", f"output_dir={run}"]
    metrics = run / "metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        if interrupt:
            while job.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 10):
                time.sleep(0.5)
            interrupt.stop()
            time.sleep(OUTAGE_SECONDS)
            interrupt.start()
        said = job.communicate()[1]
    if job.returncode or (interrupt and "Reading works again" not in said):
        raise SystemExit(f"The run failed, or did not meet the outage:\n{said[-3000:]}")
    rows = [row for row in map(json.loads, metrics.read_text().splitlines()) if row["split"] == "train"]
    seconds = sum(row["seconds"] for row in rows)
    audio = sum(row["seconds"] * row["audio_seconds_per_second"] for row in rows)
    weights = b"".join(path.read_bytes() for path in sorted(run.glob("final/*.safetensors")))
    return weights, sum(row["data_wait_seconds"] for row in rows) / seconds, audio / seconds


def compare(local: Path, url: str, relay: Relay, scratch: Path, with_outage: bool) -> None:
    size = sum(path.stat().st_size for path in (local if local.is_dir() else local.parent).iterdir())
    relay.reset()
    started = time.monotonic()
    index = open_index(url, DataConfig().read_options(CorpusConfig(url), "train"), scratch.parent)
    block_cache.leave()
    hours = index.samples.sum() / 16000 / 3600
    print(f"  {hours:.1f} hours, {len(index):,} clips, {size / 1e9:.2f} GB")
    print(f"  indexing: {time.monotonic() - started:.0f} s, {len(relay.requests)} requests, ", end="")
    print(f"{sum(relay.sizes) / size:.3f} times the corpus")
    expected, wait, speed = train(str(local), scratch / "disk")
    print(f"  from disk: data wait {wait:.1%}, {speed:,.0f} audio s/s")
    relay.reset()
    weights, wait, speed = train(url, scratch / "store")
    print(f"  from the store: data wait {wait:.1%}, {speed:,.0f} audio s/s, same weights: {weights == expected}")
    print(f"  an epoch: {sum(relay.sizes) / size:.3f} times the corpus, ", end="")
    print(f"{len(relay.requests) / hours:.1f} requests an hour")
    if with_outage:
        print(f"  with an outage, same weights: {train(url, scratch / 'outage', relay)[0] == expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=LAYOUTS)
    options = parser.parse_args()
    out, relay = options.out.absolute(), Relay(options.port)
    os.environ.update(s3_environment(relay.url), OMP_NUM_THREADS="1", ASR_TRAIN_AUDIO_CACHE_GB=str(CACHE_GB))
    if not out.exists():
        write(options.data, out, COPIES)
        pack = ["pack", out / "clips/train.jsonl", out / "packed", f"--shard-size={SHARD_SIZE}"]
        subprocess.run([*ASR_TRAIN, *pack], check=True)
    if not (store := fsspec.filesystem("s3")).exists("speech"):
        store.mkdir("speech")
        store.put(f"{out}/", "speech/", recursive=True, batch_size=4)
    relay.delay = DELAY
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ASR_TRAIN_CACHE=scratch, ASR_TRAIN_AUDIO_CACHE=scratch)
        for name in options.layouts:
            print(name)
            path = LAYOUTS[name]
            compare(out / path, f"s3://speech/{path}", relay, Path(scratch, path.replace("/", "-")), name == "Shards")


if __name__ == "__main__":
    main()
