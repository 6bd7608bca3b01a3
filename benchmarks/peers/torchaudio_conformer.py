"""A plain loop over torchaudio's Conformer with CTC: sorted batches, log mel on the device, SpecAugment, AdamW."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import soundfile
import torch
import torchaudio
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


class Model(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.mel = torchaudio.transforms.MelSpectrogram(n_fft=512, win_length=400, hop_length=160, n_mels=80)
        self.masks = torchaudio.transforms.SpecAugment(10, 40, 2, 27)
        channels = width // 2
        first = nn.Conv2d(1, channels, 3, 2, 1)
        second = nn.Conv2d(channels, channels, 3, 2, 1, groups=channels), nn.Conv2d(channels, channels, 1)
        self.subsampling, self.project = (
            nn.Sequential(first, nn.ReLU(), *second, nn.ReLU()),
            nn.Linear(20 * channels, width),
        )
        self.encoder = torchaudio.models.Conformer(width, 8, 4 * width, layers, 31, dropout=0.1)
        self.head = nn.Linear(width, 128)

    def forward(self, waveforms: Tensor, frames: Tensor, bf16: bool) -> Tensor:
        features = self.masks(self.mel(waveforms).clamp_min(1e-10).log())
        with torch.autocast(waveforms.device.type, torch.bfloat16, bf16):
            states = self.project(self.subsampling(features.mT[:, None]).transpose(1, 2).flatten(2))
            return self.head(self.encoder(states, frames)[0]).float().log_softmax(-1)


def collate(rows: list[dict[str, Any]]) -> tuple[Tensor, ...]:
    clips = [soundfile.read(row["audio"], int(16_000 * row["duration"]), dtype="float32")[0] for row in rows]
    texts = [torch.tensor(list(row["text"].encode())) for row in rows]
    lengths = (torch.tensor([len(each) for each in group]) for group in (clips, texts))
    return pad_sequence([torch.from_numpy(clip) for clip in clips], True), pad_sequence(texts, True), *lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"out": Path, "train": Path, "device": str, "seconds": float, "layers": int, "width": int, "epochs": int}
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    rows = sorted(map(json.loads, options.train.read_text().splitlines()), key=lambda row: row["duration"])
    batches: list[list[int]] = [[]]
    for number, row in enumerate(rows):
        if batches[-1] and row["duration"] * (len(batches[-1]) + 1) > options.seconds:
            batches.append([])
        batches[-1].append(number)
    order = [each for epoch in range(options.epochs) for each in random.Random(epoch).sample(batches, len(batches))]
    gpu, model = options.device == "cuda", Model(options.layers, options.width).to(options.device)
    loader = torch.utils.data.DataLoader(
        rows, batch_sampler=order, collate_fn=collate, num_workers=8 * gpu, pin_memory=gpu
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for waveforms, texts, samples, letters in loader:
        frames = samples // 640 + 1
        waveforms, texts, on_device = (
            each.to(options.device, non_blocking=True) for each in (waveforms, texts, frames)
        )
        nn.functional.ctc_loss(
            model(waveforms, on_device, options.bf16).transpose(0, 1), texts, frames, letters
        ).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        with (options.out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"audio_seconds": samples.sum().item() / 16_000}) + "\n")


if __name__ == "__main__":
    main()
