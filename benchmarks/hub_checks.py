"""Runs `check` again and again with eight workers, on a data set at a stand-in for the Hub, and counts the hangs.

python -m benchmarks.hub_checks --runs 100
"""

import argparse
import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from tests.support.stores import web_server

ROWS = 2000  # in small groups, so that threads are still fetching the later ones when the workers start
HANG_SECONDS = 120
CHECK = """
import os
os.sched_getaffinity = lambda process: range(8)  # there is a worker for each core
from asr_train.cli.main import main
raise SystemExit(main(["check", "hf://datasets/owner/name"]))
"""


def write_data_set(folder: Path) -> None:
    draw = np.random.default_rng(0)
    rows = []
    for _ in range(ROWS):
        clip = io.BytesIO()
        soundfile.write(clip, draw.uniform(-0.5, 0.5, 800), 16_000, format="WAV")
        rows.append({"audio": {"bytes": clip.getvalue(), "path": None}, "text": "a"})
    pq.write_table(pa.Table.from_pylist(rows), folder / "train-00000-of-00001.parquet", row_group_size=10)


def outcome_of_a_check(environment: dict[str, str]) -> str:
    command = [sys.executable, "-c", CHECK]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0)
    try:
        printed, _ = process.communicate(timeout=HANG_SECONDS)
    except subprocess.TimeoutExpired:
        return "hung"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if f"{ROWS:,} usable" in printed:
        return "passed"
    return "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        write_data_set(Path(data))
        hub = web_server(Path(data))
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "ASR_TRAIN_CACHE": cache}
        print(dict(Counter(outcome_of_a_check(environment) for _ in range(options.runs))))


if __name__ == "__main__":
    main()
