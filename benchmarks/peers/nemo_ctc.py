"""Trains NeMo's CTC Conformer or FastConformer under Lightning, with its loader. Runs in NeMo's environment.

The settings are those of its two recipes, with 4 blocks, fewer masks, a cosine that ends with the run, and no saving.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import lightning.pytorch as lightning
import sentencepiece
import torch
from nemo.collections.asr.models import EncDecCTCModel, EncDecCTCModelBPE
from omegaconf import OmegaConf

MODULES = "nemo.collections.asr.modules"
PIECES = 128  # a frame of 80 ms is too long for characters
ENCODERS = {
    "conformer": {
        "subsampling": "striding",
        "subsampling_factor": 4,
        "subsampling_conv_channels": 32,
        "conv_kernel_size": 31,
    },
    "fast_conformer": {
        "subsampling": "dw_striding",
        "subsampling_factor": 8,
        "subsampling_conv_channels": 64,
        "conv_kernel_size": 9,
    },
}


def read(manifest: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in manifest.read_text().splitlines()]


def loader(manifest: Path, options: argparse.Namespace) -> dict[str, Any]:
    listed = options.out / f"nemo-{manifest.name}"
    rows = [
        {"audio_filepath": row["audio"], "duration": row["duration"], "text": row["text"]} for row in read(manifest)
    ]
    listed.write_text("".join(json.dumps(row) + "\n" for row in rows))
    batches = {"batch_size": options.clips, "num_workers": 0, "shuffle": False}
    return batches | {"manifest_filepath": str(listed), "sample_rate": 16_000, "normalize_transcripts": False}


def units(options: argparse.Namespace) -> dict[str, Any]:
    texts = [row["text"] for row in read(options.train)]
    if options.recipe == "conformer":
        return {"labels": sorted(set("".join(texts)))}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=options.out / "tokenizer", vocab_size=PIECES, bos_id=-1, eos_id=-1
    )
    (options.out / "tokenizer.vocab").rename(options.out / "vocab.txt")
    return {"tokenizer": {"dir": str(options.out), "type": "bpe"}}


def settings(options: argparse.Namespace, steps: int) -> dict[str, Any]:
    vocabulary = units(options)
    labels = vocabulary.get("labels", [])
    encoder = {"feat_in": 80, "n_layers": 4, "d_model": options.width, "n_heads": 4, "dropout_emb": 0.0}
    encoder |= ENCODERS[options.recipe] | {"dropout_att": 0.1}
    if options.kernel:
        encoder["conv_kernel_size"] = options.kernel
    decoder = {"feat_in": options.width, "num_classes": len(labels) or -1, "vocabulary": labels}
    # With the recipes' 2 bands of 27 bins and 5 masks of 5% of a clip, neither model begins to learn in five epochs.
    masks = {"freq_masks": 2, "freq_width": 15, "time_masks": 2, "time_width": 20}
    features = {"features": 80, "window_size": 0.025, "n_fft": 512, "pad_to": 0}
    sorting = {"shuffle": True, "use_semi_sorted_batching": True, "drop_last": True, "labels": labels}
    cosine = {"name": "CosineAnnealing", "warmup_steps": min(200, steps // 4), "max_steps": steps, "min_lr": 1e-6}
    return vocabulary | {
        "sample_rate": 16_000,
        "ctc_reduction": "mean_batch" if options.recipe == "conformer" else "mean_volume",
        "train_ds": loader(options.train, options) | sorting,
        "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", **features},
        "spec_augment": {"_target_": f"{MODULES}.SpectrogramAugmentation", **masks},
        "encoder": {"_target_": f"{MODULES}.ConformerEncoder", **encoder},
        "decoder": {"_target_": f"{MODULES}.ConvASRDecoder", **decoder},
        "optim": {"name": "adamw", "lr": options.lr, "betas": [0.9, 0.98], "weight_decay": 1e-3, "sched": cosine},
    }


class Log(lightning.Callback):
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, number: int) -> None:
        self._write({"audio_seconds": batch[1].sum().item() / 16_000, "loss": outputs["loss"].item()})

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        if not self.options.dev:
            return
        if not model.val_dataloader():
            labels = {"labels": model.cfg.get("labels")}
            model.setup_validation_data(OmegaConf.create(loader(self.options.dev, self.options) | labels))
        model.eval()
        texts = []
        for audio, lengths, *_ in model.val_dataloader():
            scores, frames, _ = model(input_signal=audio, input_signal_length=lengths)
            texts += [each.text for each in model.decoding.ctc_decoder_predictions_tensor(scores, frames)]
        model.train()
        self._write({"split": "valid", "hypotheses": texts})

    def _write(self, row: dict[str, Any]) -> None:
        with (self.options.out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"out": Path, "train": Path, "dev": Path, "lr": float, "width": int, "kernel": int}.items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--recipe", choices=ENCODERS)
    parser.add_argument("--clips", type=int, default=4, help="in a batch")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    lightning.seed_everything(0)
    steps = options.epochs * (len(read(options.train)) // options.clips)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        limit_val_batches=0,
        use_distributed_sampler=False,
        log_every_n_steps=10**9,  # each would decode the batch
        callbacks=[Log(options)],
        **quiet,
    )
    kind = EncDecCTCModel if options.recipe == "conformer" else EncDecCTCModelBPE
    model = kind(OmegaConf.create(settings(options, steps)), trainer)
    print(f"{sum(map(torch.numel, model.parameters())):,} parameters")
    trainer.fit(model)


if __name__ == "__main__":
    main()
