"""DeepSpeed's JSON, generated from our config and merged with a user's own."""

from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import flatten
from asr_train.engine.config import EngineSetup
from asr_train.storage.files import read_json

ZERO = "zero_optimization."
# Beyond the settings that we own, these may be set. DeepSpeed would ignore a misspelt top-level key in silence,
# and its other sections replace parts of the step or the checkpoint.
_PASSED_ON = (
    "zero_optimization",
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "comms_logger",
    "flops_profiler",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
)
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
_WARMUP = "scheduler.params.warmup_num_steps"
_BY_SECONDS = "data.step_seconds, which sizes steps in seconds"


def deepspeed_json(setup: EngineSetup, processes: int) -> dict[str, Any]:
    path = setup.config.deepspeed.config
    theirs = _read(path) if path else {}
    stage = setup.config.deepspeed.stage
    if stage is None:
        stage = theirs.get(ZERO + "stage")
    if stage not in (0, 1, 2, 3):
        raise UserError(f"{path} sets no zero_optimization.stage from 0 to 3. Choose one, such as deepspeed=zero2.")
    owned = _owned(setup, stage, processes)
    merged = {key: value for key, (value, _) in owned.items()}
    for key, value in theirs.items():
        if key in owned:
            ours, setting = owned[key]
            unused = key.startswith("fp16.") and key != "fp16.enabled" and setup.precision != "fp16"
            if value != ours and not unused:
                raise UserError(
                    f"{path} sets {key} to {value!r}, but the config gives {ours!r} through {setting}. "
                    'Make them agree, or write "auto" in the file.'
                )
        elif key.partition(".")[0] in _PASSED_ON:
            merged[key] = value
        else:
            raise UserError(f"{path}: '{key}' is not supported here. {suggest(key, [*owned, *_PASSED_ON])}")
    _refuse_wrong_combinations(merged, setup, stage)
    if stage == 0:
        # Without ZeRO, DeepSpeed's half precision gives wrong gradients, and its clipping lets NaN through.
        # So it runs in fp32 under our autocast, and we unscale and clip.
        merged |= {"fp16.enabled": False, "bf16.enabled": False, "gradient_clipping": 0.0}
    nested: dict[str, Any] = {"steps_per_print": 2**31}
    for key, value in merged.items():
        *sections, name = key.split(".")
        if key.partition(".")[0] not in ("optimizer", "scheduler", "train_batch_size"):  # ours are used
            node = nested
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
    return nested


def stated_warmup(path: str) -> Any:
    return _read(path).get(_WARMUP)


def zero3_defaults(block_weights: int, block_gradients: int) -> dict[str, int]:
    """DeepSpeed's own keep a billion weights whole, and half as many gradients. These go by the largest block."""
    least = 1 << 22  # smaller transfers would be slow
    return {
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 2 * max(block_weights, least),  # prefetching runs ahead until this many are whole
        "stage3_prefetch_bucket_size": max(block_weights, least),
        "reduce_bucket_size": max(block_gradients, least),
        "sub_group_size": max(block_gradients, least),  # an update copies so many gradients to fp32 at a time
    }


def _read(path: str) -> dict[str, Any]:
    values = read_json(Path(path))
    if not isinstance(values, dict):
        raise UserError(f"deepspeed.config: {path} must hold a JSON object.")
    return {key: value for key, value in flatten(values).items() if value not in ("auto", {})}


def _owned(setup: EngineSetup, stage: int, processes: int) -> dict[str, tuple[Any, str]]:
    """DeepSpeed's key -> our value, and the setting that it comes from."""
    config = setup.config.deepspeed
    scale = setup.config.loss_scale
    optim = setup.config.optim
    # The step marks the last micro-batch itself, but offloading accumulates only if this is above 1.
    accumulation = setup.accumulation if isinstance(setup.accumulation, int) else 2
    devices = {None: None, True: "cpu", False: "none"}
    optional = {
        ZERO + "offload_optimizer.device": (devices[config.offload_optimizer], "deepspeed.offload_optimizer"),
        ZERO + "offload_param.device": (devices[config.offload_param], "deepspeed.offload_param"),
        ZERO + "reduce_bucket_size": (config.reduce_bucket_size, "deepspeed.reduce_bucket_size"),
        ZERO + "allgather_bucket_size": (config.allgather_bucket_size, "deepspeed.allgather_bucket_size"),
        ZERO + "stage3_prefetch_bucket_size": (config.prefetch_bucket_size, "deepspeed.prefetch_bucket_size"),
    }
    return {key: entry for key, entry in optional.items() if entry[0] is not None} | {
        ZERO + "stage": (stage, "deepspeed.stage"),
        "train_micro_batch_size_per_gpu": (1, _BY_SECONDS),
        "train_batch_size": (accumulation * processes, _BY_SECONDS),
        "gradient_accumulation_steps": (accumulation, "train.accum_grad"),
        "gradient_clipping": (setup.grad_clip, "train.grad_clip"),
        "zero_force_ds_cpu_optimizer": (False, "optim, which every engine uses"),
        "zero_allow_untested_optimizer": (True, "optim, which every engine uses"),
        "bf16.enabled": (setup.precision == "bf16", "use_bf16"),
        "bf16.check_grad_overflow": (True, "the rule that non-finite steps are skipped"),
        "fp16.enabled": (setup.precision == "fp16", "use_fp16"),
        "fp16.auto_cast": (False, "the rule that features stay in fp32"),
        "fp16.loss_scale": (scale.fixed or 0, "loss_scale.fixed"),
        "fp16.initial_scale_power": (scale.initial_power, "loss_scale.initial_power"),
        "fp16.loss_scale_window": (scale.window, "loss_scale.window"),
        "fp16.hysteresis": (scale.hysteresis, "loss_scale.hysteresis"),
        "fp16.consecutive_hysteresis": (False, "loss_scale.hysteresis"),
        "fp16.min_loss_scale": (scale.minimum, "loss_scale.minimum"),
        "optimizer.type": (_OPTIMIZERS.get(optim.name, optim.name), "optim.name"),
        "optimizer.params.lr": (optim.lr, "optim.lr"),
        "optimizer.params.betas": (optim.betas, "optim.betas"),
        "optimizer.params.eps": (optim.eps, "optim.eps"),
        "optimizer.params.weight_decay": (optim.weight_decay, "optim.weight_decay"),
        "scheduler.type": (_SCHEDULERS.get(setup.schedule, setup.schedule), "schedule"),
        "scheduler.params.warmup_min_lr": (0, "schedule"),
        "scheduler.params.warmup_max_lr": (optim.lr, "optim.lr"),
        _WARMUP: (setup.warmup_steps, "schedule.warmup_steps"),
        "scheduler.params.total_num_steps": (setup.max_steps, "train.max_steps"),
    }


def _refuse_wrong_combinations(merged: dict[str, Any], setup: EngineSetup, stage: int) -> None:
    for part, lowest in (("offload_optimizer", 1), ("offload_param", 3)):
        device = merged.get(f"{ZERO}{part}.device", "none")
        if device not in ("none", "cpu") or merged.get(f"{ZERO}{part}.ratio", 1) != 1:
            raise UserError(f"deepspeed: {part} to NVMe, or in part, cannot be checkpointed. Offload all to the cpu.")
        if device == "cpu" and stage < lowest:
            raise UserError(f"deepspeed.{part} needs ZeRO stage {lowest} or above, but the stage is {stage}.")
    stored = setup.precision if stage else "fp32"
    for key, dtype in (("weights_dtype", setup.config.weights_dtype), ("frozen_dtype", setup.config.frozen_dtype)):
        if dtype not in (None, stored):
            reason = "gives wrong half-precision gradients"
            if stage:
                reason = "keeps all weights in the training precision"
            raise UserError(
                f"{key}={dtype}: ZeRO-{stage} {reason}, so it must be {stored}. Remove it, or use fsdp=full."
            )
