"""Passes one run from engine to engine in mid-epoch, and compares it with an unbroken run in one process.

python benchmarks/engine_handover.py DATA [KEY=VALUE ...]
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from ranks import start_ranks

from asr_train.cli.main import train_main
from asr_train.objectives.contract import Supervised
from asr_train.storage.files import read_rows

LEGS = ((2, "deepspeed=zero3", 20), (2, "fsdp=full", 40), (3, "fsdp=none", 65), (1, "fsdp=none", 80))
TOLERANCE = 1e-3


def train_and_record(arguments: list[str], record: Path) -> None:
    losses = Supervised.losses

    def recording(objective: Any, model: Any, batch: Any, prepared: Any) -> Any:
        with record.open("a") as file:
            file.write(json.dumps({"step": batch.step, "ids": batch.ids}) + "\n")
        return losses(objective, model, batch, prepared)

    Supervised.losses = recording
    train_main(arguments)


def run(folder: Path, legs: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    settings = [f"data.train={sys.argv[1]}", "data.step_seconds=40", "train.log_interval=1"]
    settings += ["schedule=inverse_sqrt", "schedule.warmup_steps=20"]  # each leg has its own limit, and the same rates
    for processes, engine, steps in legs:
        arguments = [*settings, *sys.argv[2:], engine, f"train.max_steps={steps}", f"output_dir={folder}"]
        for rank in start_ranks(processes, train_and_record, arguments, folder / "seen.jsonl"):
            rank.join()
    return list(read_rows(folder / "metrics.jsonl")), list(read_rows(folder / "seen.jsonl"))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, _ = run(Path(scratch, "unbroken"), LEGS[-1:])
        passed, seen = run(Path(scratch, "passed"), LEGS)
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(passed, unbroken, strict=True))
    uses = Counter((passed[part["step"] - 1]["epoch"], key) for part in seen for key in part["ids"])
    print(f"largest difference in loss over {len(passed)} steps: {gap:.1e}")
    print(f"utterances in each epoch: {dict(Counter(epoch for epoch, _ in uses))}; most uses: {max(uses.values())}")
    sys.exit(gap > TOLERANCE or max(uses.values()) > 1)


if __name__ == "__main__":
    main()
