"""A Conformer of 120 M parameters and a Whisper-small architecture in bf16 on one GPU, each beside a peer.

Clips and weights are generated, so nothing is downloaded. `--tiny` is a trial of the script that also runs on a CPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from generated import write_clips, write_whisper
from turns import ours, peer, run

WARM_UP = 5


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
    device, tiny, readings = options.device, options.tiny, []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    if device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[0]
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device. `--device cpu --tiny` tries the script without one.")
        threading.Thread(target=watch_gpu, args=(readings,), daemon=True).start()
    shrink, bf16 = 0.02 if tiny else 1.0, device == "cuda"
    (layers, width), seconds = (1, 32) if tiny else (20, 512), options.seconds * shrink
    clips = max(1, round(options.seconds / 25))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        spelt = write_clips(folder / "letters.jsonl", 300 if tiny else 2000, 14, shrink)
        tokens = write_clips(folder / "tokens.jsonl", (8 if tiny else 20) * clips, 3, shrink)
        whisper = write_whisper(folder / "whisper", *((1, 16, 300) if tiny else (12, 768, 51865)))
        epochs = 1 if tiny else 3
        own = [f"device={device}", f"use_bf16={bf16}", "train.report=false", "data.augment.speeds=[1]"]
        theirs = ["--device", device, *["--bf16"] * bf16]
        conformer = ["model=conformer_large", "model.decoder_layers=0", "model.ctc_weight=1", f"model.layers={layers}"]
        conformer += [
            "optim=adamw",  # as in the plain loop
            f"model.width={width}",
            f"model.feed_forward={4 * width}",
            f"model.subsampling_channels={width // 2}",
        ]
        conformer += [f"data.train={spelt}", f"data.step_seconds={seconds}", "train.max_epoch=1"]
        plain = ["--train", spelt, "--seconds", seconds, "--layers", layers, "--width", width, "--epochs", 1]
        tuning = ["model=whisper", f"model.pretrained={whisper}", "model.language=en", f"data.train={tokens}"]
        tuning += [f"data.step_seconds={(clips + 0.5) * 12.6 * shrink}", f"train.max_epoch={epochs}"]
        seq2seq = ["--train", tokens, "--model", whisper, "--clips", clips, "--epochs", epochs]
        contenders = {
            "Conformer, asr_train": ours(*own, *conformer),
            "Conformer, plain loop over torchaudio's": peer(sys.executable, "torchaudio_conformer.py", *theirs, *plain),
            "Whisper, asr_train": ours(*own, *tuning),
            "Whisper, Seq2SeqTrainer": peer(sys.executable, "seq2seq_whisper.py", *theirs, *seq2seq),
        }
        if (count := len(gpus.split(","))) > 1:
            larger = [f"data.step_seconds={count * seconds}", f"train.max_epoch={count}"]
            several = ours(*own, *conformer, *larger, processes=count)._replace(
                environment={"CUDA_VISIBLE_DEVICES": gpus}
            )
            contenders[f"Conformer, asr_train on {count} GPUs"] = several
        if not tiny:
            contenders["Conformer, asr_train with compile=true"] = ours(*own, *conformer, "compile=true")
        print("| | Audio s/s | GPU busy (%) | First step (s) |\n|---|---|---|---|")
        for number, (name, contender) in enumerate(contenders.items()):
            timing = run(contender, folder / str(number), 4 if device == "cuda" else 1, WARM_UP)
            during = [busy for moment, busy in readings if timing.span[0] <= moment <= timing.span[1]]
            busy = f"{statistics.fmean(during):.0f}" if during else "not measured"
            print(f"| {name} | {timing.speed:.0f} | {busy} | {timing.first_step:.0f} |", flush=True)


if __name__ == "__main__":
    main()
