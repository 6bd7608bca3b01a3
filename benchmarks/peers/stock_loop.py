"""A careful loop over transformers and peft: features made beforehand, steps of clips of like length, fused AdamW."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import peft
import soundfile
import torch
import transformers
from seq2seq_whisper import collate, examples

Step = dict[str, Any]  # the model's arguments, and the `seconds` of audio


def in_steps(rows: list[dict[str, Any]], seconds: float) -> list[list[dict[str, Any]]]:
    steps: list[list[dict[str, Any]]] = [[]]
    for row in sorted(rows, key=lambda row: row["seconds"]):
        if steps[-1] and sum(each["seconds"] for each in steps[-1]) + row["seconds"] > seconds:
            steps.append([])
        steps[-1].append(row)
    random.Random(0).shuffle(steps)
    return steps


def whisper(options: argparse.Namespace) -> tuple[Any, list[Step]]:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, use_kernels=False)
    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    rows = examples(options.train, model, processor, "en")
    return model, [collate(step) for step in in_steps(rows, options.seconds)]


def parakeet(options: argparse.Namespace) -> tuple[Any, list[Step]]:
    model = transformers.AutoModelForTDT.from_pretrained(options.model, use_kernels=False)
    model.encoder.layerdrop = 0.0  # as in asr_train, so that both compute every layer
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    rows = []
    for row in map(json.loads, options.train.read_text().splitlines()):
        samples, rate = soundfile.read(row["audio"], int(16_000 * row["duration"]), dtype="float32")
        rows.append({"samples": samples, "text": row["text"].lower(), "seconds": len(samples) / rate})
    steps = []
    for step in in_steps(rows, options.seconds):
        audio = [row["samples"] for row in step]
        inputs = processor(audio=audio, text=[row["text"] for row in step], sampling_rate=16_000, return_tensors="pt")
        steps.append({**inputs, "seconds": sum(row["seconds"] for row in step)})
    return model, steps


def add_lora(model: Any, rank: int) -> None:
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if "encoder.layers." in name]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"out": Path, "train": Path, "model": str, "device": str, "seconds": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    is_whisper = transformers.AutoConfig.from_pretrained(options.model).model_type == "whisper"
    model, steps = whisper(options) if is_whisper else parakeet(options)
    if options.lora:
        add_lora(model, options.lora)
    trained = [weight for weight in model.to(options.device).train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    for step in steps * options.epochs:
        inputs = {name: each.to(options.device) for name, each in step.items() if name != "seconds"}
        with torch.autocast(options.device, torch.bfloat16, options.bf16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 5.0)
        optimizer.step()
        optimizer.zero_grad()
        with (options.out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"audio_seconds": step["seconds"], "loss": loss.item()}) + "\n")


if __name__ == "__main__":
    main()
