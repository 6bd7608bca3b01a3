"""Fine-tunes Whisper with Seq2SeqTrainer in the usual way: features made beforehand and padded to 30 s."""

import argparse
import json
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


def examples(manifest: Path, model: Any, processor: Any, language: str) -> list[dict[str, Any]]:
    generation, found, space = model.generation_config, [], " " * (language != "zh")
    prefix = [
        generation.lang_to_id[f"<|{language}|>"],
        generation.task_to_id["transcribe"],
        generation.no_timestamps_token_id,
    ]
    for row in map(json.loads, manifest.read_text().splitlines()):
        samples, rate = soundfile.read(row["audio"], int(16_000 * (row.get("duration") or 30)), dtype="float32")
        features = processor.feature_extractor(samples, sampling_rate=rate, return_tensors="pt").input_features[0]
        tokens = processor.tokenizer.encode(space + row["text"].lower(), add_special_tokens=False)
        labels = torch.tensor([*prefix, *tokens, generation.eos_token_id])
        found.append({"input_features": features, "labels": labels, "seconds": len(samples) / rate})
    return found


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "input_features": torch.stack([row["input_features"] for row in rows]),
        "labels": pad_sequence([row["labels"] for row in rows], True, -100),
        "seconds": sum(row["seconds"] for row in rows),
    }


class LoggingTrainer(transformers.Seq2SeqTrainer):
    def training_step(self, model: Any, inputs: dict[str, Any], *more: Any) -> torch.Tensor:
        seconds = inputs.pop("seconds")
        loss = super().training_step(model, inputs, *more)
        with Path(self.args.output_dir, "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"audio_seconds": seconds}) + "\n")
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"out": Path, "train": Path, "model": str, "device": str, "clips": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--language", default="en")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    # On a GPU it would fetch kernels from the Hub, and fail when it is offline.
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, use_kernels=False)
    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    settings = transformers.Seq2SeqTrainingArguments(
        str(options.out),
        per_device_train_batch_size=options.clips,
        num_train_epochs=options.epochs,
        learning_rate=options.lr,
        warmup_steps=10,
        seed=options.seed,
        bf16=options.bf16,
        use_cpu=options.device == "cpu",
        dataloader_num_workers=0 if options.device == "cpu" else 4,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    LoggingTrainer(model, settings, collate, examples(options.train, model, processor, options.language)).train()
    for part in (model, processor) if options.save else ():
        part.save_pretrained(options.out / "hf")


if __name__ == "__main__":
    main()
