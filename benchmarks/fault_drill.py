"""Kills a run at random moments, half of them inside a save, and compares its end with an unbroken run's.

python benchmarks/fault_drill.py DATA [--kills 50] [--processes 2] [KEY=VALUE ...]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from ranks import start_ranks

from asr_train.cli.main import train_main
from asr_train.models.weights import read_safetensors


def logged(run: Path) -> list[dict[str, object]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    timings = ("seconds", "data_wait_seconds", "audio_seconds_per_second", "peak_memory_bytes")
    return [{key: value for key, value in row.items() if key not in timings} for row in rows]


def saves_in_flight(run: Path) -> set[Path]:
    return {path for path in run.glob("checkpoints/.step-*") if path.suffix != ".removed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_intermixed_args()
    settings = ["+exp=tiny", f"data.train={options.data}", "data.valid_share=0.1", "data.step_seconds=8"]
    settings += [f"train.max_steps={12 * options.kills}", "train.validate_interval=25", "train.log_interval=2"]
    settings += ["checkpoint.interval=3", "checkpoint.metric=loss", *options.settings]
    draw, in_saves = random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, run = Path(scratch, "unbroken"), Path(scratch, "killed")
        for rank in start_ranks(options.processes, train_main, [*settings, f"output_dir={unbroken}"]):
            rank.join()
        for kill in range(options.kills + 1):
            leftovers = saves_in_flight(run)
            arguments = [*settings, f"output_dir={run}", f"data.num_workers={draw.randint(0, 1)}"]
            ranks = start_ranks(options.processes, train_main, arguments)
            if kill < options.kills:
                time.sleep(draw.uniform(0.2, 2.2))
                while kill % 2 and ranks[0].is_alive() and saves_in_flight(run) <= leftovers:
                    time.sleep(0.001)
                time.sleep(draw.uniform(0, 0.01))
                if not all(rank.is_alive() for rank in ranks):
                    sys.exit(f"The run ended before kill {kill + 1}. If it finished, raise train.max_steps.")
                for rank in ranks:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(rank.pid, signal.SIGKILL)
            for rank in ranks:
                rank.join()
            in_saves += bool(saves_in_flight(run) - leftovers)
        ours, theirs = read_safetensors(run / "final"), read_safetensors(unbroken / "final")
        same_weights = len(theirs) > 0 and all(torch.equal(ours[name], theirs[name]) for name in theirs)
        same_log = logged(run) == logged(unbroken)
        resumes = (run / "train.log").read_text().count("Resuming from")
    print(f"{options.kills} kills, {in_saves} of them inside a save; {resumes} resumes from a checkpoint")
    print(f"identical weights: {same_weights}; identical log: {same_log}")
    sys.exit(not (same_weights and same_log))


if __name__ == "__main__":
    main()
