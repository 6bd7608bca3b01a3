"""Runs the GPU tests and the GPU benchmark within ten minutes, offline, and prints a report to send to us."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from re import MULTILINE, findall

import torch

from asr_train.data.loading.workers import usable_cores
from asr_train.engine.machine import unusable_gpu

CHECKOUT = Path(__file__).parents[1]
LOG = CHECKOUT / "exp" / "gpu-check.log"
SECONDS_FOR_TESTS, SECONDS_IN_ALL = 240, 570
LIBRARIES = ("torch", "accelerate", "transformers", "deepspeed")


def run_python(arguments: list[object], seconds: float) -> tuple[str, str]:
    """What it printed, and how it ended. Its output is added to the log."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with LOG.open("a+", errors="replace") as log:
        start, command = log.tell(), [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            ending = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            ending = f"NOT FINISHED in {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(start)
        return log.read(), ending


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", action="store_true", help="try this script on a CPU: the tests are all skipped")
    options, started = parser.parse_args(), time.monotonic()
    if not (options.trial or torch.cuda.is_available()):
        sys.exit(f"{unusable_gpu() or 'torch finds no GPU here. Without one, `make test` is the check to run'}.")
    LOG.parent.mkdir(exist_ok=True)
    LOG.write_text("")
    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    gigabytes = min((gpu.total_memory // 2**30 for gpu in gpus), default=0)

    print(f"Running the tests. All output goes to {LOG}.", file=sys.stderr)
    workers = max(1, min(usable_cores() - 2, gigabytes // 4, 14))  # each holds a CUDA context and its ranks'
    folders = ["tests/gpu", "tests/engine", "tests/models", "tests/training"]
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", f"--numprocesses={workers}", "--dist=loadgroup"]
    tested, tests_ending = run_python([*pytest, *folders], SECONDS_FOR_TESTS)
    results = findall(r"^\[gw\d+\] \[.*?\] (PASSED|FAILED|ERROR|SKIPPED) (.*\S)", tested, MULTILINE)

    print("Running the benchmark.", file=sys.stderr)
    size = ["--device=cpu", "--tiny"] if options.trial else [f"--seconds={min(400, 10 * gigabytes)}"]
    timed, benchmark_ending = run_python(["benchmarks/gpu.py", *size], SECONDS_IN_ALL - (time.monotonic() - started))

    counts = Counter(outcome.lower() for outcome, _ in results)
    facts = {
        "GPUs": f"{len(gpus)} x {gpus[0].name}, {gigabytes} GB" if gpus else "none",
        "Host": f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}",
        "CUDA, cuDNN": f"{torch.version.cuda}, {torch.backends.cudnn.version()}",
        "Libraries": ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
        "Tests": f"{tests_ending}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}",
        "Benchmark": benchmark_ending,
        "Minutes": f"{(time.monotonic() - started) / 60:.1f}",
    }
    print("| | |\n|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items()), "", sep="\n")
    print(*findall(r"^\|.*", timed, MULTILINE), "", sep="\n")
    for outcome, test in results:
        if outcome in ("FAILED", "ERROR"):
            print(f"- {outcome}: {test}")
    return int({tests_ending, benchmark_ending} != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
