"""Two ranks of one thread against one, and where the difference from twice the speed goes.

Each step of model=conformer is made in four ways, one after the other, so that a drifting machine affects all alike.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
from ranks import start_ranks
from turns import PLAIN

from asr_train.cli.process import keep_freed_memory
from asr_train.config.job import Command, training_job
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import Topology
from asr_train.engine.base import Engine
from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.run.build import build_run
from asr_train.training.monitoring.profiling import manual_garbage_collection
from asr_train.training.step import accumulate, prepare_step

WARM_UP, STEPS = 4, 64


def measure(manifest: Path, folder: str) -> None:
    config = training_job(Command([*PLAIN, f"data.train={manifest}", f"output_dir={folder}", "device=cpu"])).config
    keep_freed_memory()
    ranks, setup = Ranks(cpu=True), EngineSetup(config, "fp32", config.train.grad_clip, 1)
    single = copy.copy(ranks)
    single.rank, single.count = 0, 1
    run = build_run(config, setup, None, ranks)
    alone = create_engine(run.model, setup, single)
    together = create_engine(build_run(config, setup, None, ranks).model, setup, ranks)

    def step(engine: Engine, number: int, topology: Topology, takes_part: bool = True) -> float:
        """Milliseconds, from reading the audio to the update."""
        ranks.barrier()
        started = time.perf_counter()
        if not takes_part:
            return 0.0
        with loading(
            [run.sampler.request(number // 32, number % 32, number, topology)], 0, run.data.augmenter
        ) as steps:
            batches = next(steps).batches
        accumulate(engine, run.objective, prepare_step(engine, run.objective, batches))
        engine.ranks.barrier()
        engine.update(1e-4)
        return 1000 * (time.perf_counter() - started)

    half, times = Topology(ranks.rank, 2), []
    with manual_garbage_collection():
        for number in range(STEPS):
            whole = step(alone, number, Topology(), takes_part=number % 2 == ranks.rank)
            in_turn = sum(step(alone, number, half, takes_part=turn == ranks.rank) for turn in range(2))
            times.append([whole, in_turn, step(alone, number, half), step(together, number, half)])
    whole, in_turn, at_once, shared = np.array(ranks.gather(times))[:, WARM_UP:].T  # each is [steps, ranks]
    if ranks.is_main:
        report(whole.sum(1), in_turn, at_once, shared.max(1))
    close_process_group()


def report(one: np.ndarray, in_turn: np.ndarray, at_once: np.ndarray, two: np.ndarray) -> None:
    stages = {
        "Half of one rank's step": one / 2,
        "Work that does not halve: the update, and starting each operator": in_turn.mean(1),
        "Both cores being busy": at_once.mean(1),
        "Waiting for the slower half": at_once.max(1),
        "Summing gradients, and the other collectives": two,
    }
    print("| | Adds (ms) | Step (ms) | Speed against one rank |\n|---|---|---|---|")
    before = 0.0
    for name, times in stages.items():
        print(f"| {name} | {times.mean() - before:.0f} | {times.mean():.0f} | {one.sum() / times.sum():.2f} |")
        before = times.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of manifests that egs/an4 writes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for rank in start_ranks(2, measure, options.data / "train.jsonl", folder):
            rank.join()
            if rank.exitcode:
                raise SystemExit("The measurement failed.")


if __name__ == "__main__":
    main()
