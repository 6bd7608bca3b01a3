"""Each rank's peak memory for a large speech LLM, from the start to final/, with a resume on another number of ranks.

python benchmarks/large_model.py [--trained] [ENGINE ...]
"""

import argparse
import json
import os
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers
from generated import write_clips, write_language_model, write_whisper
from ranks import start_ranks

from asr_train.cli.main import train_main
from asr_train.engine.memory import peak_bytes

ENGINES = {"fsdp": "fsdp=full", "zero3": "deepspeed=zero3"}
LEGS = ((2, 2), (3, 3))  # the ranks, and the step that they train to
WIDTH, CLASSES = 1536, 32_000
BLOCK = WIDTH * WIDTH * (4 + 3 * 11 / 4)  # the weights of its attention and feed-forward layers
# Bytes for a trained weight: its master, gradient and two moments, and the master and moments in the save buffer.
TRAINED, FROZEN = 4 + 4 + 8 + 12, 2


def train_and_measure(settings: list[str], folder: Path) -> None:
    with (folder / "output.txt").open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    train_main([*settings, f"output_dir={folder}"])
    (folder / f"peak-{os.environ['RANK']}.json").write_text(json.dumps(peak_bytes(torch.device("cpu"))))


def run_leg(settings: list[str], folder: Path, ranks: int, steps: int) -> int:
    """Returns the highest peak."""
    folder.mkdir(exist_ok=True)
    for rank in start_ranks(ranks, train_and_measure, [*settings, f"train.max_steps={steps}"], folder):
        rank.join()
        if rank.exitcode:
            raise SystemExit((folder / "output.txt").read_text()[-4000:])
    return max(json.loads((folder / f"peak-{rank}.json").read_text()) for rank in range(ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=", ".join(ENGINES))
    parser.add_argument("--trained", action="store_true", help="train all of a model of 0.4 B, not LoRA on 1.4 B")
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"  # saving a model imports DeepSpeed, which would warn
    transformers.logging.disable_progress_bar()
    print("| Engine | Ranks | Trained | Frozen | Libraries (GB) | Peak above them | Share | Limit | Minutes |")
    print("|---" * 9 + "|", flush=True)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).absolute()
        train, valid = (
            write_clips(folder / "train.jsonl", 40, 4, 0.02),
            write_clips(folder / "valid.jsonl", 2, 4, 0.005),
        )
        encoder = write_whisper(folder / "encoder", 1, 16, 300)
        small = write_language_model(folder / "small", 2, 16, 300)
        large = write_language_model(folder / "large", 12 if options.trained else 48, WIDTH, CLASSES)
        common = ["model=speech_llm", f"model.encoder={encoder}", f"data.train={train}", f"data.valid={valid}"]
        common += ["model.freeze_llm=false"] if options.trained else ["model.lora.rank=16"]
        common += ["device=cpu", "use_bf16=true", "frozen_dtype=bf16", "data.step_seconds=0.9", "train.report=false"]
        common += ["shard_inference=true", "train.step_timeout_seconds=1800"]
        for name in options.engines:
            for ranks, steps in LEGS:
                settings, run = [*common, ENGINES[name]], folder / name
                libraries = run_leg([*settings, f"model.pretrained={small}"], folder / f"{name}-small", ranks, steps)
                started = time.monotonic()
                peak = run_leg([*settings, f"model.pretrained={large}"], run, ranks, steps) - libraries
                sizes = re.findall(r"([\d,]+) trainable and ([\d,]+) frozen", (run / "train.log").read_text())[-1]
                trained, frozen = (int(each.replace(",", "")) for each in sizes)
                share = (trained * TRAINED + frozen * FROZEN) / ranks
                sizes = [libraries, peak, share, 1.3 * share + BLOCK * FROZEN]
                row = [name, ranks, f"{trained / 1e6:.0f} M", f"{frozen / 1e6:.0f} M"]
                row += [*(f"{size / 1e9:.2f}" for size in sizes), f"{(time.monotonic() - started) / 60:.1f}"]
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
