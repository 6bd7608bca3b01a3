"""Trains FunASR's CTC Conformer with FunASR's trainer, loader and defaults. Runs in the peers' environment.

Its own launcher insists on a GPU, so this calls its Trainer. It saves nothing, and validates only with --dev.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path
from typing import Any

import soundfile
import torch
from funasr import AutoModel
from funasr.register import tables
from funasr.train_utils.trainer_ds import Trainer

SPACE = "_"  # its character tokenizer drops spaces


def settings(options: argparse.Namespace, tokens: list[str], listed: Path) -> dict[str, Any]:
    encoder = {"output_size": options.width, "attention_heads": 4, "linear_units": 4 * options.width, "num_blocks": 4}
    encoder |= {"cnn_module_kernel": 15}
    encoder |= {"macaron_style": True, "use_cnn_module": True, "activation_type": "swish", "input_layer": "conv2d"}
    masks = {"freq_mask_width_range": [0, 15], "num_freq_mask": 2, "time_mask_width_range": [0, 20], "num_time_mask": 2}
    batches = {"batch_sampler": "EspnetStyleBatchSampler", "batch_type": "length", "batch_size": 100 * options.seconds}
    return {
        "model": "CTC",
        "model_conf": {},
        "encoder": "ConformerEncoder",
        "encoder_conf": encoder | {"rel_pos_type": "latest"},
        "frontend": "WavFrontend",
        "frontend_conf": {"fs": 16_000, "n_mels": 80},
        "normalize": "UtteranceMVN",
        "normalize_conf": {"norm_vars": True},
        "specaug": "SpecAug",
        "specaug_conf": masks | {"apply_time_warp": False},
        "tokenizer": "CharTokenizer",
        "tokenizer_conf": {"token_list": tokens, "unk_symbol": "<unk>"},
        "optim": "adamw",
        "optim_conf": {"lr": options.lr},
        "scheduler_conf": {"warmup_steps": 200},
        "dataset_conf": batches | {"index_ds": "IndexDSJsonl"},
        "train_data_set_list": str(listed),
        "valid_data_set_list": str(listed),
        "device": options.device,
        "ncpu": torch.get_num_threads(),
        "disable_update": True,
    }


class LoggingTrainer(Trainer):
    def forward_step(self, model: Any, batch: dict[str, Any], loss_dict: dict[str, Any]) -> None:
        loss_dict["audio_seconds"] = (batch["speech_lengths"] / 100 + 0.02).sum()  # frames lose 20 ms of a clip
        super().forward_step(model, batch, loss_dict)

    def log(self, loss_dict: dict[str, Any], **more: Any) -> None:
        super().log(loss_dict, **more)
        with Path(self.output_dir, "metrics.jsonl").open("a") as file:
            file.write(json.dumps({key: loss_dict[key].item() for key in ("audio_seconds", "loss")}) + "\n")


@torch.no_grad()
def transcribe(model: Any, frontend: Any, tokens: list[str], audio: str, device: str) -> str:
    samples = torch.from_numpy(soundfile.read(audio, dtype="float32")[0])[None]
    states, _ = model.encode(*(each.to(device) for each in frontend(samples, [samples.shape[1]])))
    path = model.ctc.argmax(states)[0].tolist()
    return "".join(tokens[token] for token, _ in groupby(path) if token).replace(SPACE, " ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"out": Path, "train": Path, "dev": Path, "test": Path, "device": str, "lr": float}.items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--seconds", type=int, help="of padded audio in a batch")
    parser.add_argument("--width", type=int, default=144)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.train.read_text().splitlines()]
    texts, listed = [row["text"].replace(" ", SPACE) for row in rows], options.out / "train.jsonl"
    with listed.open("w") as file:
        for row, text in zip(rows, texts, strict=True):
            lengths = {"source_len": int(100 * soundfile.info(row["audio"]).duration), "target_len": len(text)}
            file.write(json.dumps({"key": row["id"], "source": row["audio"], "target": text, **lengths}) + "\n")
    tokens = ["<blank>", *sorted(set("".join(texts))), "<unk>"]
    built = AutoModel(**settings(options, tokens, listed))
    # Its CTC model takes two results from an encoder, and its Conformer gives three.
    built.model.encoder.register_forward_hook(lambda _module, _inputs, results: results[:2])
    kwargs = {key: value for key, value in built.kwargs.items() if key != "model"}
    print(f"{sum(map(torch.numel, built.model.parameters())):,} parameters")
    trainer = LoggingTrainer(
        device=options.device, output_dir=str(options.out), validate_interval=10**9, save_checkpoint_interval=10**9
    )
    model, optimizer, scheduler = trainer.warp_optim_scheduler(trainer.warp_model(built.model, **kwargs), **kwargs)
    loader = tables.dataloader_classes["DataloaderMapStyle"](**kwargs)

    def heard_in(manifest: Path) -> dict[str, str]:
        rows = map(json.loads, manifest.read_text().splitlines())
        return {
            row["id"]: transcribe(model.eval(), kwargs["frontend"], tokens, row["audio"], options.device)
            for row in rows
        }

    for epoch in range(options.epochs):
        trainer.train_epoch(model, optimizer, scheduler, None, *loader.build_iter(epoch), epoch)
        if options.dev:
            with (options.out / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"split": "valid", "hypotheses": list(heard_in(options.dev).values())}) + "\n")
    if options.test:
        (options.out / "test.hyp").write_text(
            "".join(f"{key}\t{text}\n" for key, text in heard_in(options.test).items())
        )


if __name__ == "__main__":
    main()
