"""Dev CER against CPU time from scratch, beside NeMo and FunASR, each on one core.

A peer gets a short trial of each learning rate, and then as many epochs at the best one as fill the budget. asr_train
has its default settings, but CTC alone, as the peers have. Runs that have ended are kept in OUT, so the same command
goes on where it stopped.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from matplotlib.figure import Figure
from turns import CTC, KEEP_FREED_MEMORY, Contender, nemo_python, ours, peer, peer_python, plain_manifest

from asr_train.scoring.error_rates import Pair, count_errors, percentage

WIDTH = 96  # gives a peer about as many parameters as conformer_small
GUESSING = 78  # a model gets a CER above this by writing nothing, or common letters
PEERS = {
    "NeMo Conformer": ("nemo_ctc.py", "--recipe", "conformer"),
    "NeMo FastConformer": ("nemo_ctc.py", "--recipe", "fast_conformer"),
    "FunASR Conformer": ("funasr_conformer.py", "--device", "cpu", "--seconds", 60),
}


class Point(NamedTuple):
    minutes: float  # of CPU time since the launch, in all of the trainer's processes
    cer: float


def cpu_minutes(process: psutil.Process) -> float:
    seconds = 0.0
    for each in [process, *process.children(recursive=True)]:
        try:
            seconds += sum(each.cpu_times()[:4])  # its own, and that of its children that have ended
        except psutil.NoSuchProcess:
            continue
    return seconds / 60


def cer_of(row: dict, dev: Path) -> float:
    if "hypotheses" not in row:
        return row["cer"]
    clips = map(json.loads, dev.read_text().splitlines())
    pairs = [Pair(clip["id"], clip["text"], text) for clip, text in zip(clips, row["hypotheses"], strict=True)]
    return percentage(count_errors(pairs, "cer")) or 0.0


def curve(contender: Contender, folder: Path, dev: Path) -> list[Point]:
    """One point for each validation, timed from outside by when its line appears."""
    record, metrics = folder.with_name(f"{folder.name}.json"), folder / "metrics.jsonl"
    if record.exists():
        return [Point(*each) for each in json.loads(record.read_text())]
    if folder.exists():
        raise SystemExit(f"{folder} holds a run that did not end, and whose time is not known. Remove it.")
    folder.mkdir(parents=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", **contender.environment}
    with (folder / "output.txt").open("w") as output:
        command = [str(each) for each in contender.command(folder)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    watched, times = psutil.Process(process.pid), []
    while process.returncode is None:
        time.sleep(0.5)
        minutes, _ = cpu_minutes(watched), process.poll()
        validations = metrics.read_bytes().count(b'"split": "valid"') if metrics.exists() else 0
        times += [minutes] * (validations - len(times))
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    rows = [row for row in map(json.loads, metrics.read_text().splitlines()) if row.get("split") == "valid"]
    points = [Point(minutes, cer_of(row, dev)) for minutes, row in zip(times, rows, strict=True)]
    record.write_text(json.dumps(points))
    print(f"{folder.name}: dev CER {points[-1].cer:.1f} after {points[-1].minutes:.1f} CPU minutes", flush=True)
    return points


def peers_curve(name: str, options: argparse.Namespace, train: Path, dev: Path) -> list[Point]:
    python = nemo_python(options.nemo) if name.startswith("NeMo") else peer_python(options.peers)

    def trained(rate: float, epochs: int) -> list[Point]:
        shared = "--train", train, "--dev", dev, "--width", WIDTH
        contender = peer(python, *PEERS[name], *shared, "--lr", rate, "--epochs", epochs)
        folder = options.out / f"{name.lower().replace(' ', '-')}-{rate:g}-{epochs}"
        return curve(contender._replace(environment=KEEP_FREED_MEMORY), folder, dev)

    trials = {rate: trained(rate, options.trial_epochs) for rate in options.rates}
    best = min(trials, key=lambda rate: trials[rate][-1].cer)
    if trials[best][-1].cer > GUESSING:
        print(f"{name} has hardly begun to learn in any trial, so its rate is uncertain. Raise --trial-epochs.")
    if len(trials) > 1 and best in (min(trials), max(trials)):
        print(f"{name}'s best rate, {best:g}, is at an end of --rates. Add one beyond it.")
    first, *_, last = trials[best]
    an_epoch = (last.minutes - first.minutes) / (options.trial_epochs - 1)
    return trained(best, max(options.trial_epochs, 1 + round((options.minutes - first.minutes) / an_epoch)))


def draw(curves: dict[str, list[Point]], shorter: list[Point], path: Path) -> None:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="CPU minutes, on one core", ylabel="Dev CER (%)")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=name)
    if shorter:
        axes.plot(*zip(*shorter, strict=True), "o", color="C0", fillstyle="none", label="asr_train, fewer epochs")
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="the folder of train.jsonl and dev.jsonl")
    parser.add_argument("out", type=Path)
    parser.add_argument("--against", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peers", type=Path, default=Path("exp/peers"), help="FunASR's environment")
    parser.add_argument("--nemo", type=Path, default=Path("exp/nemo"), help="NeMo's environment")
    parser.add_argument("--minutes", type=float, default=30, help="a peer's budget, without its trials")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3])
    parser.add_argument("--trial-epochs", type=int, choices=range(2, 100), default=3, metavar="N")
    parser.add_argument("--epochs", type=int, nargs="*", default=[10, 2, 3], help="of our runs; the first is the curve")
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.sched_setaffinity(0, {options.core})
    train, dev = (plain_manifest(options.corpus / f"{split}.jsonl", options.out) for split in ("train", "dev"))
    data = f"data.train={train}", f"data.valid={dev}"
    own = [curve(ours(CTC, *data, f"train.max_epoch={n}"), options.out / f"ours-{n}", dev) for n in options.epochs]
    theirs = {name: peers_curve(name, options, train, dev) for name in options.against}
    curves = {"asr_train": own[0], **theirs} if own else theirs
    draw(curves, [points[-1] for points in own[1:]], options.out / "time_to_accuracy.png")
    print("| | CPU minutes | Best dev CER | asr_train's minutes to reach it |\n|---|---|---|---|")
    for name, points in curves.items():
        best = min(point.cer for point in points)
        reached = [point.minutes for run in own for point in run if point.cer <= best]
        print(f"| {name} | {points[-1].minutes:.1f} | {best:.1f} | {f'{min(reached):.1f}' if reached else 'never'} |")


if __name__ == "__main__":
    main()
