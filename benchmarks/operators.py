"""Counts the operators that a training step gives to a GPU, on the tests' pretend CUDA. Views do not count.

python -m benchmarks.operators data.train=MANIFEST data.step_seconds=300 [SETTING...]
"""

import multiprocessing
import sys
import tempfile
from typing import Any

from asr_train.cli.main import main
from asr_train.models.heads.transducer import paths
from asr_train.training.loop import Trainer
from tests.support.pretend_cuda import pretend


def count(settings: list[str]) -> None:
    record = pretend()
    train_step = Trainer.train_step

    def as_one_kernel(*tensors: Any) -> None:
        """The loop stands in for the Triton kernel, which needs a driver."""
        before = record.operators
        paths.step_by_step(*tensors)
        in_loops.append(record.operators - before)
        record.operators = before + 1

    def counted_step(*arguments: Any) -> bool:
        record.operators = 0
        in_loops.clear()
        has_stepped = train_step(*arguments)
        without_triton = record.operators + sum(in_loops) - len(in_loops)
        print(f"{record.operators:,} operators, or {without_triton:,} without Triton", flush=True)
        return has_stepped

    in_loops: list[int] = []
    paths.recurrence_for = lambda *_: as_one_kernel
    Trainer.train_step = counted_step
    with tempfile.TemporaryDirectory() as folder:
        fixed = ["device=cuda", "data.num_workers=0", "data.valid_share=0", "train.max_steps=2", f"output_dir={folder}"]
        main(["train", "--processes=1", *fixed, *settings])


if __name__ == "__main__":
    process = multiprocessing.get_context("fork").Process(target=count, args=(sys.argv[1:],))
    process.start()
    process.join()
    sys.exit(process.exitcode)
