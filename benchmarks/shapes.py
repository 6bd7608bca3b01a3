"""Over an epoch of LibriSpeech's lengths: the shapes that a GPU plans for, and the graphs that inductor compiles."""

import tempfile
from pathlib import Path

import numpy as np
from generated import write_clips
from torch._dynamo.utils import counters

from asr_train.api import train
from asr_train.audio.features import frame_count
from asr_train.audio.rounded_shapes import rounded
from asr_train.config.job import Command, training_job
from asr_train.data.sampling.requests import Topology
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.run.build import build_run

HUNDRED_HOURS = 28_539  # clips


def count_shapes(manifest: Path, ranks: int, seconds_a_rank: int = 400) -> str:
    """Of rank 0, with the default speed perturbation."""
    settings = [f"data.train={manifest}", f"data.step_seconds={ranks * seconds_a_rank}", "resume=never"]
    config = training_job(Command(settings)).config
    sampler = build_run(config, EngineSetup(config, "fp32", 1.0, 1), None, Ranks(cpu=True)).sampler
    shapes = []
    for number in range(len(sampler.plan(0))):
        clips = sampler.request(0, number, number, Topology(0, ranks)).micro_batches[0].clips
        if clips:
            shapes.append((len(clips), int(frame_count(np.array([clip.row.samples for clip in clips])).max())))
    ffts = {rows * frames for rows, frames in shapes}
    convolutions = {(rounded(rows), rounded(frames)) for rows, frames in shapes}
    counts = ranks, len(shapes), len(set(shapes)), len(convolutions), len(ffts), len(set(map(rounded, ffts)))
    padding = sum(rounded(rows) * rounded(frames) for rows, frames in shapes) / sum(map(np.prod, shapes)) - 1
    return f"| {' | '.join(map(str, counts))} | {padding:.0%} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips, valid = write_clips(folder / "few.jsonl", 300, 10, 1), write_clips(folder / "valid.jsonl", 10, 10, 1)
        settings = ["+exp=tiny", f"data.train={clips}", f"data.valid={valid}", "data.step_seconds=60", "device=cpu"]
        limits = {"max_steps": None, "max_epoch": 1, "validate_interval": 20, "report": False}
        steps = train(*settings, "compile=true", f"output_dir={folder / 'run'}", {"train": limits}).step
        print(f"{counters['stats']['unique_graphs']} graph(s) were compiled in {steps} steps and their validations.\n")
        manifest = write_clips(folder / "train.jsonl", HUNDRED_HOURS, 10, 1)
        print("| Ranks | Steps | Shapes of a convolution | Rounded | Shapes of the FFT | Rounded | Added padding |")
        print("|---" * 7 + "|", *(count_shapes(manifest, ranks) for ranks in (1, 8)), sep="\n")


if __name__ == "__main__":
    main()
