"""Two ranks of one thread against one, on the same steps of the default model, and where the difference goes."""

import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranks import start_ranks
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from turns import parser_for, spread

from asr_train.cli.main import train_main
from asr_train.engine.base import Engine
from asr_train.engine.ranks import Ranks
from asr_train.run import train as running
from asr_train.training.reporter import Reporter

WARM_UP, STEPS = 2, 22
PARTS = ("forward and backward", "update", "waiting for the other rank", "reading audio and the rest")


def train_and_time(settings: list[str], folder: Path, reduces: bool) -> None:
    """Writes the milliseconds of each part of a step. Unless it `reduces`, gradients are not sent."""
    spent: Counter[str] = Counter()
    marks: list[Counter[str]] = []

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            spent[part] -= time.perf_counter()
            result = function(*arguments)
            spent[part] += time.perf_counter()
            return result

        return call

    def new_engine(*arguments: Any, create: Callable[..., Engine] = running.create_engine) -> Engine:
        engine = create(*arguments)
        if not reduces:
            engine.wrapped.register_comm_hook(None, noop_hook)
        return engine

    Engine.forward, Engine.backward = timed(Engine.forward, PARTS[0]), timed(Engine.backward, PARTS[0])
    Engine.update, Ranks.sum = timed(Engine.update, PARTS[1]), timed(Ranks.sum, PARTS[2])
    Reporter.step = lambda *_: marks.append(Counter({**spent, "step": time.perf_counter()}))
    running.create_engine = new_engine
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    train_main([*settings, f"output_dir={folder}"])
    each = {part: 1000 * (marks[-1][part] - marks[WARM_UP - 1][part]) / (STEPS - WARM_UP) for part in marks[-1]}
    each[PARTS[3]] = each["step"] - sum(each[part] for part in PARTS[:3])
    (folder / f"times-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(each))


def measure(settings: list[str], ranks: int, reduces: bool = True, copies: int = 1) -> dict[str, float]:
    """The mean over all processes of `copies` runs side by side."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(copies)]
        for process in [each for one in folders for each in start_ranks(ranks, train_and_time, settings, one, reduces)]:
            process.join()
            if process.exitcode:
                raise SystemExit(f"Training failed with: {' '.join(settings)}")
        found = [json.loads(path.read_text()) for path in Path(scratch).glob("*/times-*.json")]
    return {part: statistics.fmean(each[part] for each in found) for part in ("step", *PARTS)}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    settings = [f"data.train={options.data / 'train.jsonl'}", f"device={options.device}", f"train.max_steps={STEPS}"]
    settings += ["train.report=false", "train.tensorboard=false"]
    cases = {
        "one rank": (1, True, 1),
        "one rank, beside another run": (1, True, 2),
        "two ranks that send no gradients": (2, False, 1),
        "two ranks": (2, True, 1),
    }
    rounds = [{name: measure(settings, *case) for name, case in cases.items()} for _ in range(options.rounds)]
    print(f"| Milliseconds | Step | {' | '.join(PARTS)} | Speed against one rank |\n" + "|---" * 7 + "|")
    for name in cases:
        times = (f"{statistics.fmean(each[name][part] for each in rounds):.0f}" for part in ("step", *PARTS))
        speed = spread([each["one rank"]["step"] / each[name]["step"] for each in rounds])
        print(f"| {name} | {' | '.join(times)} | {speed} |")


if __name__ == "__main__":
    main()
