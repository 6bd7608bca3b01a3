"""Compares what a Whisper predicts from its sparse and its real window with what it predicts from all 30 s.

python benchmarks/sparse_window.py MODEL MANIFEST...

The clips must be in English, at 16 kHz. Four of each manifest are used.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F

from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.engine.frozen import for_inference
from asr_train.models.contract import Origin
from asr_train.models.families.whisper.config import WhisperConfig
from asr_train.models.families.whisper.model import FAMILY

CLIPS = 4


def predictions(config: WhisperConfig, clips: list[tuple[torch.Tensor, str]]) -> tuple[torch.Tensor, float]:
    """[tokens, classes] of log-probabilities along the transcripts, and the CPU seconds that they take."""
    model = FAMILY.create(config, FAMILY.own_tokenizer(config), Origin())
    model.calibrate(torch.device("cpu"))
    forward = for_inference(model, torch.bfloat16, torch.device("cpu"))
    rows = [Row(Utterance("", AudioRef("")), len(samples), model.tokenizer.encode(text)) for samples, text in clips]
    batch = replace(Batch.of([samples for samples, _ in clips], rows), needs_predictions=True)
    started = time.process_time()
    logits, lengths = forward(lambda model, batch: model.losses(batch), batch)["attention"].predictions
    seconds = time.process_time() - started
    real = torch.cat([row[:length] for row, length in zip(logits, lengths, strict=True)])
    return real.float().log_softmax(1), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifests", type=Path, nargs="+")
    options = parser.parse_args()
    clips = []
    for manifest in options.manifests:
        lines = manifest.read_text().splitlines()
        for row in map(json.loads, lines[:: -(-len(lines) // CLIPS)]):
            samples, _ = soundfile.read(manifest.parent / row["audio"], dtype="float32")
            clips.append((torch.from_numpy(samples), row["text"].capitalize()))
    found = {
        window: predictions(WhisperConfig(pretrained=options.model, language="en", window=window), clips)
        for window in ("full", "sparse", "real")
    }
    for window, (scores, seconds) in found.items():
        divergence = F.kl_div(scores, found["full"][0], reduction="batchmean", log_target=True)
        print(f"{window}: KL {divergence:.4f}, {seconds:.2f} s")


if __name__ == "__main__":
    main()
