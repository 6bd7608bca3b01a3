"""The checks that span a config's sections: unknown keys, settings without effect, and missing files."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr_train.config.compose import config_groups
from asr_train.config.schema import RunConfig, run_config
from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import flatten
from asr_train.data.config import DataConfig
from asr_train.data.formats import FORMATS
from asr_train.inference.config import DecodingConfig
from asr_train.inference.methods import METHODS, methods_with
from asr_train.models.config import HeadsConfig
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.objectives.config import PolicyConfig
from asr_train.storage.paths import data_files, no_such_data
from asr_train.storage.stores import is_url

_Idle = tuple[list[str], str]  # keys without effect, and what they need

# FunASR's settings, and what to write here instead.
_FUNASR_TRAINER = {
    "max_epoch": "train.max_epoch",
    "accum_grad": "train.accum_grad",
    "grad_clip": "train.grad_clip",
    "grad_clip_type": "train.grad_clip, which always limits the 2-norm",
    "log_interval": "train.log_interval",
    "validate_interval": "train.validate_interval",
    "save_checkpoint_interval": "checkpoint.interval",
    "keep_nbest_models": "checkpoint.keep_nbest_models",
    "avg_keep_nbest_models_type": "checkpoint.metric",
    "best_model_criterion": "checkpoint.metric",
    "avg_nbest_model": "checkpoint.avg_nbest_model",
    "early_stopping_patience": "train.early_stopping_patience",
    "use_deepspeed": "deepspeed=zero2, or another stage",
    "deepspeed_config": "deepspeed.config",
    "use_wandb": "train.trackers=[wandb]",
    "wandb_project": "train.tracker_project",
    "use_fsdp": "fsdp=full",
    "use_ddp": "the launcher's --num_processes: DDP is on with several",
    "find_unused_parameters": "the model's own `skips_parameters`",
    "effective_save_name_excludes": "checkpoint.excludes",
}
_FUNASR_KEYS = {
    **_FUNASR_TRAINER,
    **{f"train_conf.{key}": ours for key, ours in _FUNASR_TRAINER.items()},
    **{f"train_conf.{key}": key for key in ("resume", "use_fp16", "use_bf16")},
    "train_conf": "train.* and checkpoint.*",
    "enable_tf32": "tf32",
    "cudnn_deterministic": "deterministic",
    "init_param": "init_from.path",
    "ignore_init_mismatch": "init_from.excludes",
    "excludes": "init_from.excludes",
    "scope_map": "init_from.rename",
    "lora_only": "model.lora.rank",
    "freeze_param": "model.freeze",
    "optim_conf": "optim.*",
    "optim_conf.lr": "optim.lr",
    "optim_conf.weight_decay": "optim.weight_decay",
    "scheduler": "schedule=inverse_sqrt for warmuplr, or cosine, linear or constant",
    "scheduler_conf": "schedule.*",
    "scheduler_conf.warmup_steps": "schedule.warmup_steps",
    "fp16": "weights_dtype=fp16 with use_fp16=true",
    "bf16": "weights_dtype=bf16",
    "train_data_set_list": "data.train",
    "valid_data_set_list": "data.valid",
    "dataset_conf": "data.*",
    "dataset_conf.batch_type": "data.step_seconds",
    "dataset_conf.batch_size": "data.step_seconds, which covers all ranks and micro-batches",
    "dataset_conf.sort_size": "data.sort_pool",
    "dataset_conf.num_workers": "data.num_workers",
    "dataset_conf.max_source_length": "data.max_seconds",
    "dataset_conf.min_source_length": "data.min_seconds",
    "dataset_conf.max_target_length": "data.max_tokens",
    "dataset_conf.min_target_length": "data.min_tokens",
    "dataset_conf.max_token_length": "data.max_seconds and data.max_tokens",
}


def checked_config(values: dict[str, Any], config_dir: str | None = None) -> RunConfig:
    """The config that these values give. Hydra only merges, since `+` and `++` would get past a schema of its own."""
    _refuse_foreign_keys(values, config_groups(config_dir))
    return run_config(values)


def refuse_settings_without_effect(config: RunConfig, keys: Collection[str]) -> None:
    """Refuses any of these keys that the rest of the config leaves without effect."""
    for idle_keys, needed in _idle_settings(config):
        for key in idle_keys:
            if key in keys:
                raise UserError(f"{key} has no effect without {needed}. Add that, or leave the setting out.")


def check_run(config: RunConfig) -> None:
    """Refuses a config that cannot start a run, though each of its sections is right."""
    if not config.output_dir.strip():
        raise UserError("output_dir is empty. Is a shell variable not set? Name the run's folder.")
    _require_corpora(config.data)
    config.objective.check_complete()
    _require_files(config)
    _require_validation_sets(config)


def _refuse_foreign_keys(values: dict[str, Any], groups: Collection[str]) -> None:
    """Refuses a key outside every section. It is FunASR's, or is misspelt, or lacks its section."""
    defaults = asdict(RunConfig())
    known = [*flatten(defaults), *groups, "objective.teacher", "model.dropout", "model.freeze"]
    for key in flatten(values):
        section = key.partition(".")[0]
        if section in defaults:
            continue
        if section == "exp":
            raise UserError("The experiment's file must begin with the line: # @package _global_")
        if "batch_size" in key and key not in _FUNASR_KEYS:
            raise UserError(f"Unknown key '{key}'. A step's size is data.step_seconds, in seconds of audio.")
        ours = _FUNASR_KEYS.get(key) or _FUNASR_KEYS.get(section)
        if ours:
            raise UserError(f"Unknown key '{key}': that is FunASR's name. Here, use {ours}.")
        by_last_part = {each.rpartition(".")[2]: each for each in known}
        near = difflib.get_close_matches(key, by_last_part, n=1, cutoff=0.85)
        meant = by_last_part[near[0]] if near else key
        raise UserError(f"Unknown key '{key}'. {suggest(meant, known)}")


def _idle_settings(config: RunConfig) -> Iterator[_Idle]:
    """The keys that do not act in this config, with what they need."""
    yield from _idle_in_data(config.data)
    if not (config.data.valid or config.data.valid_share):
        keys = ["checkpoint.metric", "checkpoint.avg_nbest_model", "data.max_valid_hours"]
        if config.checkpoint.final in ("average", "best"):
            keys.append("checkpoint.final")
        if config.train.validate_interval not in ("auto", None):
            keys.append("train.validate_interval")
        yield keys, "data.valid or data.valid_share"
    if config.checkpoint.final != "auto":
        yield ["checkpoint.start_share"], "checkpoint.final=auto"
    if not (config.init_from.path or config.model.source_keys):
        yield ["checkpoint.start_share"], "init_from.path or a pretrained model"
    if config.train.max_steps or config.train.max_epoch:
        yield ["train.default_epochs"], "train.max_steps=null and train.max_epoch=null"
    if not config.train.trackers:
        yield ["train.tracker_project"], "train.trackers"
    if isinstance(config.objective, PolicyConfig) and not config.objective.reference:
        yield ["objective.trust_code"], "objective.reference"
    yield from _idle_in_decoding(config.decoding)
    yield from _idle_with_the_model(config)


def _idle_in_data(data: DataConfig) -> Iterator[_Idle]:
    if not data.augment.noise_dir:
        names = ("noise_probability", "noise_min_snr_db", "noise_max_snr_db")
        yield [f"data.augment.{name}" for name in names], "data.augment.noise_dir"
    if not data.augment.reverb_dir:
        yield ["data.augment.reverb_probability"], "data.augment.reverb_dir"
    if not data.unlabelled:
        yield [f"labelling.{name}" for name in ("teacher", "rounds", "keep_share", "trust_code")], "data.unlabelled"
    if len(data.corpora("train")) + len(data.corpora("unlabelled")) < 2:
        yield ["data.temperature"], "data.train as a list of several corpora"


def _idle_in_decoding(decoding: DecodingConfig) -> Iterator[_Idle]:
    if not decoding.lm:
        yield ["decoding.lm_weight", "decoding.word_bonus"], "decoding.lm"
    if not decoding.hotwords:
        yield ["decoding.hotword_weight"], "decoding.hotwords"
    for name in ("beam", "ctc_weight", "length_penalty", "hotword_weight"):
        if name not in METHODS[decoding.method].settings:
            yield [f"decoding.{name}"], f"decoding.method={' or '.join(methods_with(name))}"


def _idle_with_the_model(config: RunConfig) -> Iterator[_Idle]:
    model = config.model
    if isinstance(model, HeadsConfig) and not model.decoder_layers:
        yield ["model.label_smoothing"], "model.decoder_layers above 0"
    if isinstance(model, ConformerConfig):
        if model.experts == 1:
            yield ["model.balance_weight"], "model.experts above 1"
        if not model.streaming:
            yield ["decoding.endpoint_ms"], "model.streaming=true"
        if not config.init_from.path:
            yield ["tokenizer.grow"], "init_from.path"
    if model.family == "whisper":
        if not model.timestamp_share:
            yield ["model.split_seconds"], "model.timestamp_share above 0"
        if model.task == "translate":
            yield ["model.split_seconds"], "model.task=transcribe"


def _require_corpora(data: DataConfig) -> None:
    if not (data.train or data.unlabelled):
        raise UserError("data.train is not set. Name the training data: data.train=PATH, or data.unlabelled=PATH.")
    for split in ("train", "valid", "keep", "unlabelled"):
        for corpus in data.corpora(split).values():
            try:
                data_files(corpus.path)
            except UserError as error:
                raise UserError(f"data.{split}: {error}") from error
            name = corpus.format or data.format
            if name is not None and name not in FORMATS:
                raise UserError(f"data.format: there is no format '{name}'. {suggest(name, FORMATS)}")


def _require_files(config: RunConfig) -> None:
    data = config.data
    files = {
        "tokenizer.path": config.tokenizer.path,
        "decoding.lm": config.decoding.lm,
        "deepspeed.config": config.deepspeed.config,
        "data.augment.noise_dir": data.augment.noise_dir,
        "data.augment.reverb_dir": data.augment.reverb_dir,
    }
    if data.audio_root and not is_url(data.audio_root):
        files["data.audio_root"] = data.audio_root
    if config.resume not in ("auto", "never"):
        files["resume"] = config.resume
    for key, path in files.items():
        if path and not Path(path).exists():
            raise UserError(f"{key}: {no_such_data(path)}")


def _require_validation_sets(config: RunConfig) -> None:
    valid_sets = _validation_sets(config.data)
    needs_validation = {
        "train.early_stopping_patience": config.train.early_stopping_patience,
        "train.validate_first": config.train.validate_first is True,
        "checkpoint.valid_set": config.checkpoint.valid_set,
    }
    for key, value in needs_validation.items():
        if value and not valid_sets:
            raise UserError(f"{key} needs validation data. Set data.valid or data.valid_share.")
    name = config.checkpoint.valid_set
    if name and name not in valid_sets:
        raise UserError(f"checkpoint.valid_set: there is no validation set '{name}'. {suggest(name, valid_sets)}")


def _validation_sets(data: DataConfig) -> Collection[str]:
    if data.valid_share:
        return data.corpora("train")
    return data.corpora("valid")
