"""A Conformer of 120 M parameters, and fine-tunes of Whisper-small's and Parakeet's architectures, beside peers.

They train in bf16 on one GPU. Clips and weights are generated, so nothing is downloaded. `--tiny` is a trial of the
script that also runs on a CPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from generated import write_clips, write_parakeet, write_whisper
from torch.utils.benchmark import Timer
from turns import BARE_STEPS, Contender, ours, peer, run

WARM_UP = 5
TOKENS_A_SECOND = 3
MEAN_SECONDS = 12.6  # of a generated clip


class Entry(NamedTuple):
    name: str
    contender: Contender
    operations: float  # in the blocks' linear layers for a second of real audio, forwards and backwards


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path, gpus: str) -> None:
        self.folder = folder
        self.gpus = gpus
        self.tiny = options.tiny
        self.shrink = 0.02 if options.tiny else 1.0
        self.seconds = options.seconds * self.shrink
        self.clips = max(1, round(options.seconds / 25))  # in a fine-tune's step
        is_bf16 = options.device == "cuda"
        self.own = [f"device={options.device}", f"use_bf16={is_bf16}", "data.augment.speeds=[1]", *BARE_STEPS]
        self.theirs = ["--device", options.device, *["--bf16"] * is_bf16]
        self.letters = write_clips(folder / "letters.jsonl", 300 if self.tiny else 2000, 14, self.shrink)
        count = (8 if self.tiny else 20) * self.clips
        self.tokens = write_clips(folder / "tokens.jsonl", count, TOKENS_A_SECOND, self.shrink)

    def fine_tunes(self) -> Iterator[Entry]:
        step = (self.clips + 0.5) * MEAN_SECONDS * self.shrink
        own = [*self.own, f"data.train={self.tokens}", f"data.step_seconds={step}", "train.max_epoch=1"]
        loop = [sys.executable, "stock_loop.py", *self.theirs, "--train", self.tokens, "--seconds", step]

        layers, width, classes = (1, 16, 300) if self.tiny else (12, 768, 51865)
        model = write_whisper(self.folder / "whisper", layers, width, classes)
        products = layers * width**2 * (50 * 14 + TOKENS_A_SECOND * 14)  # with the cross-attention's keys and values
        whisper = ["model=whisper", f"model.pretrained={model}", "model.language=en"]
        yield Entry("Whisper, asr_train", ours(*own, *whisper), 6 * products)
        yield Entry("Whisper, stock loop", peer(*loop, "--model", model), 6 * products)

        layers, width, classes = (1, 16, 300) if self.tiny else (24, 1024, 8193)
        model = write_parakeet(self.folder / "parakeet", layers, width, classes)
        products = layers * width**2 * 12.5 * 23
        parakeet = ["model=pretrained", f"model.pretrained={model}", "model.lora.rank=16"]
        yield Entry("Parakeet with LoRA, asr_train", ours(*own, *parakeet), 4 * products)  # its weights are frozen
        yield Entry("Parakeet with LoRA, stock loop", peer(*loop, "--model", model, "--lora", 16), 4 * products)

    def conformers(self) -> Iterator[Entry]:
        layers, width = (1, 32) if self.tiny else (20, 512)
        operations = 6 * layers * width**2 * 25 * 23
        own = [*self.own, "model=conformer_large", "model.decoder_layers=0", "model.ctc_weight=1"]
        own += [f"model.layers={layers}", f"model.width={width}", f"model.feed_forward={4 * width}"]
        own += [f"model.subsampling_channels={width // 2}", "optim=adamw"]  # as in the plain loop
        own += [f"data.train={self.letters}", f"data.step_seconds={self.seconds}", "train.max_epoch=1"]
        plain = [*self.theirs, "--train", self.letters, "--seconds", self.seconds, "--epochs", 1]
        loop = peer(sys.executable, "torchaudio_conformer.py", *plain, "--layers", layers, "--width", width)
        yield Entry("Conformer, asr_train", ours(*own), operations)
        yield Entry("Conformer, plain loop over torchaudio's", loop, operations)
        count = len(self.gpus.split(","))
        if count > 1:
            larger = [f"data.step_seconds={count * self.seconds}", f"train.max_epoch={count}"]
            several = ours(*own, *larger, processes=count)._replace(environment={"CUDA_VISIBLE_DEVICES": self.gpus})
            yield Entry(f"Conformer, asr_train on {count} GPUs", several, operations / count)
        if not self.tiny:
            yield Entry("Conformer, asr_train with compile=true", ours(*own, "compile=true"), operations)


def matrix_rate(device: str) -> float:
    """The operations a second that the device reaches in one large product."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (512, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / Timer("matrix @ matrix", globals={"matrix": matrix}).blocked_autorange().median


def watch_gpu(readings: list[tuple[float, float]]) -> None:
    """nvidia-smi's utilisation: the share of time in which a kernel runs."""
    command = ["nvidia-smi", f"--id={os.environ['CUDA_VISIBLE_DEVICES']}", "--query-gpu=utilization.gpu"]
    while True:
        busy = subprocess.check_output([*command, "--format=csv,noheader,nounits"], text=True).strip()
        if busy.isdigit():  # a MIG slice reports none
            readings.append((time.monotonic(), float(busy)))
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--seconds", type=float, default=400, help="of audio in a Conformer's step; 400 is for 40 GB")
    options = parser.parse_args()
    readings: list[tuple[float, float]] = []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    if options.device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[0]
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device. `--device cpu --tiny` tries the script without one.")
        threading.Thread(target=watch_gpu, args=(readings,), daemon=True).start()
    rate = matrix_rate(options.device)
    print(f"| | Audio s/s | Share of {rate / 1e12:.3g} TFLOP/s (%) | GPU busy (%) | First step (s) |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch), gpus)
        for number, entry in enumerate([*bench.fine_tunes(), *bench.conformers()]):
            timing = run(entry.contender, Path(scratch, str(number)), 4 if options.device == "cuda" else 1, WARM_UP)
            during = [busy for moment, busy in readings if timing.span[0] <= moment <= timing.span[1]]
            busy = f"{statistics.fmean(during):.0f}" if during else "not measured"
            share = 100 * timing.speed * entry.operations / rate
            print(f"| {entry.name} | {timing.speed:.0f} | {share:.1f} | {busy} | {timing.first_step:.0f} |", flush=True)


if __name__ == "__main__":
    main()
