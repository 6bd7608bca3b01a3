"""Runs trainers in turns and times them from outside, by when each line of their metrics.jsonl appears."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import soundfile

ASR_TRAIN = [sys.executable, "-m", "asr_train.cli"]
PEERS = Path(__file__).parent / "peers"
# What asr_train asks of glibc on its own.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}
CTC = "model=conformer_small"  # the default without its transducer, since the peers have only a CTC head
PLAIN = ("model=conformer", "optim=adamw")  # the model and the optimizer that the peers have too
# Nothing but training steps, as in the peers' loops.
BARE_STEPS = ("data.valid_share=0", "text.style=given", "data.check_text=false", "checkpoint.final=last")
BARE_STEPS += ("train.report=false",)


class Contender(NamedTuple):
    command: Callable[[Path], list[object]]  # from the run folder
    environment: Mapping[str, str] = {}


class Timing(NamedTuple):
    speed: float  # seconds of real audio a second, after the warm-up steps
    first_step: float  # seconds from the launch to the end of the first step
    memory: float  # GB: the largest process's peak resident size
    span: tuple[float, float]  # of the timed steps, on the monotonic clock


def ours(*settings: object, processes: int = 1) -> Contender:
    command = [*ASR_TRAIN, "train", "--processes", processes, "train.log_interval=1"]
    return Contender(lambda folder: [*command, *settings, f"output_dir={folder}"])


def peer(python: object, script: str, *arguments: object) -> Contender:
    return Contender(lambda folder: [python, PEERS / script, "--out", folder, *arguments])


def parser_for(
    description: str | None, data: str = "the folder of manifests that egs/an4 writes"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def peer_python(environment: Path, requirements: str = "requirements.txt") -> Path:
    """Installs the peers from PyPI, unless that has been done."""
    if not (environment / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", "-r", PEERS / requirements], check=True)
        (environment / ".installed").touch()
    return environment.absolute() / "bin/python"


def nemo_python(environment: Path) -> Path:
    return peer_python(environment, "nemo_requirements.txt")


def plain_manifest(manifest: Path, folder: Path) -> Path:
    """A copy with whole paths and durations, which every trainer is given."""
    rows = []
    for row in map(json.loads, manifest.read_text().splitlines()):
        audio = str(manifest.absolute().parent / row["audio"])
        rows.append(json.dumps(row | {"audio": audio, "duration": soundfile.info(audio).duration}) + "\n")
    path, text = folder.absolute() / manifest.name, "".join(rows)
    if path.exists() and path.read_text() != text:
        raise SystemExit(f"{path} exists, and is no copy of {manifest}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sample(manifest: Path, every: int, folder: str) -> Path:
    path = Path(folder, f"every-{every}.jsonl")
    path.write_text("".join(manifest.read_text().splitlines(keepends=True)[::every]))
    return path


def run(contender: Contender, folder: Path, threads: int, warm_up: int = 2) -> Timing:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), **contender.environment}
    folder.mkdir(parents=True, exist_ok=True)
    metrics, arrivals, started = folder / "metrics.jsonl", [], time.monotonic()
    with (folder / "output.txt").open("w") as output:
        command = [str(each) for each in contender.command(folder)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        arrivals += [time.monotonic()] * (lines - len(arrivals))
        if ended:
            break
        time.sleep(0.02)
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    audio = sum(json.loads(line)["audio_seconds"] for line in metrics.read_text().splitlines()[warm_up:])
    span = arrivals[warm_up - 1], arrivals[-1]
    return Timing(audio / (span[1] - span[0]), arrivals[0] - started, usage.ru_maxrss * 1024 / 1e9, span)


def in_turns(
    contenders: Mapping[str, Contender], rounds: int, threads: int, warm_up: int = 2
) -> dict[str, list[Timing]]:
    """Also prints the table of them."""
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                timings[name].append(run(contender, Path(folder), threads, warm_up))
            print(f"{name}: {timings[name][-1].speed:.1f} audio s/s", file=sys.stderr)
    print("| | Audio s/s | First step (s) | Peak memory (GB) |\n|---|---|---|---|")
    for name, found in timings.items():
        print(f"| {name} | {' | '.join(spread(column) for column in list(zip(*found, strict=True))[:3])} |")
    return timings


def print_ratios(timings: Mapping[str, Sequence[Timing]], pairs: Sequence[tuple[str, str]]) -> None:
    """Each ratio is taken within a round, so that a machine whose speed drifts does not blur it."""
    print("\n| Ratio | Audio s/s | First step | Peak memory |\n|---|---|---|---|")
    for one, other in pairs:
        rounds = list(zip(timings[one], timings[other], strict=True))
        print(f"| {one} / {other} | {' | '.join(spread([a[n] / b[n] for a, b in rounds]) for n in range(3))} |")


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
