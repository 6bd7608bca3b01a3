"""The trainer's step against a bare loop over the same model and ready batches, and the share of the matmul rate.

The two take turns step by step in one process: the bare step runs while the trainer asks for its next batch.
"""

import copy
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from ranks import start_ranks
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from turns import PLAIN, parser_for, spread

from asr_train.cli.main import train_main
from asr_train.core.batch import Batch
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import StepBatch
from asr_train.run import train

STEPS_A_ROUND, WARM_UP = 20, 3


class Loss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, batch: Batch) -> Tensor:
        return self.model.losses(batch)["ctc"].sums.sum() / batch.token_lengths.sum()


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(device: torch.device) -> float:
    size, times = 1024 if device.type == "cpu" else 8192, []
    square = torch.randn(size, size, device=device)
    for _ in range(20):
        started = clock(device)
        square @ square
        times.append(clock(device) - started)
    return 2 * size**3 / min(times)


def measure(settings: list[str], threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    engines, create_engine, steps = [], train.create_engine, WARM_UP + rounds * STEPS_A_ROUND
    bare, trainer, operations = [], [], []

    def noting_engine(*arguments: Any) -> Any:
        engines.append(create_engine(*arguments))
        return engines[0]

    def in_turns(loaded: list[StepBatch]) -> Iterator[StepBatch]:
        device, loss = engines[0].ranks.device, Loss(engines[0].model)
        wrapped = nn.parallel.DistributedDataParallel(loss) if engines[0].ranks.count > 1 else loss
        optimizer = torch.optim.AdamW(loss.parameters(), 1e-4, fused=True)
        for step in loaded:
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                loss(step.batches[0].to(device))
            operations.append(3 * counter.get_total_flops())
        for step in loaded:
            started = clock(device)
            wrapped(step.batches[0].to(device)).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
            bare.append((handed_over := clock(device)) - started)
            yield step
            trainer.append(clock(device) - handed_over)

    @contextmanager
    def ready(*arguments: Any) -> Iterator[Iterator[StepBatch]]:
        with loading(*arguments) as loaded:
            yield in_turns(list(islice(loaded, steps + 1)))

    with patch("asr_train.run.trainer.loading", ready), patch.object(train, "create_engine", noting_engine):
        train_main([*settings, f"train.max_steps={steps + 1}", "train.report=false", "train.estimate_time=false"])
    rate, parts = matmul_rate(engines[0].ranks.device), range(WARM_UP, steps, STEPS_A_ROUND)
    if os.environ.get("RANK", "0") == "0":
        bare, trainer, operations = (
            [sum(each[n : n + STEPS_A_ROUND]) for n in parts] for each in (bare, trainer, operations)
        )
        print(
            "Time against the bare loop (%):", spread([100 * (a / b - 1) for a, b in zip(trainer, bare, strict=True)])
        )
        shares = [100 * done / seconds / rate for done, seconds in zip(operations, trainer, strict=True)]
        print(f"Share of {rate / 1e9:.0f} GFLOP/s (%):", spread(shares))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            *PLAIN,
            f"data.train={options.data}/train.jsonl",
            f"device={options.device}",
            f"output_dir={folder}",
        ]
        for rank in start_ranks(options.processes, measure, settings, options.threads, options.rounds):
            rank.join()
            if rank.exitcode:
                raise SystemExit(rank.exitcode)


if __name__ == "__main__":
    main()
