"""Which dtypes are in force, and the loss scale that fp16 needs."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

import torch

from asr_train.core import private_apis
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.engine.config import DtypeName, EngineConfig, LossScaleConfig

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def named_precision(name: str, device: torch.device) -> torch.dtype:
    """What `precision=NAME` gives on this device."""
    if name not in ("auto", *DTYPES):
        raise UserError(f"There is no precision '{name}'. Choose from: auto, {', '.join(DTYPES)}.")
    config = EngineConfig(auto_precision=name == "auto", use_fp16=name == "fp16", use_bf16=name == "bf16")
    return DTYPES[choose_precision(config, device)]


def choose_precision(config: EngineConfig, device: torch.device) -> DtypeName:
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    name: DtypeName = "fp32"
    if config.use_fp16:
        name = "fp16"
    elif config.use_bf16:
        name = "bf16"
    if config.auto_precision:
        if device.type == "cuda":
            name = "bf16" if native_bf16 else "fp16"
        elif private_apis.cpu_has_bf16_units():
            name = "bf16"
    elif device.type == "cpu":
        is_native = name == "fp32" or (name == "bf16" and private_apis.cpu_has_bf16_instructions())
        if not is_native:
            logger.warning("%s is really used, but this CPU is likely to be several times slower in it.", name)
    elif name == "bf16" and not native_bf16:
        raise UserError("This GPU has no bf16. Choose the precision fp16 or auto.")
    elif name == "fp32" and native_bf16:
        logger.warning("The precision is fp32. With the precision bf16, this GPU is faster and needs less memory.")
    for key, dtype in (("weights_dtype", config.weights_dtype), ("fsdp.param_dtype", config.fsdp.param_dtype)):
        if dtype == "fp16" and name != "fp16":
            raise UserError(f"{key}=fp16 gives fp16 gradients, which vanish without a loss scale. Set use_fp16=true.")
    return name


@dataclass
class LossScaleState:
    scale: float
    good_steps: int = 0
    overflows: int = 0


class LossScaler:
    """One rule for all engines, so that the scale moves alike under each and passes from one to another.

    torch's GradScaler has no hysteresis or minimum, and DeepSpeed's scaler exists only inside its optimizers.
    """

    def __init__(self, config: LossScaleConfig) -> None:
        self.config = config
        self.state = LossScaleState(config.fixed or 2.0**config.initial_power)

    @property
    def can_fall(self) -> bool:
        return self.config.fixed is None and self.state.scale > self.config.minimum

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.config.fixed is None:
            self.state = build(LossScaleState, state)

    def update(self, overflowed: bool) -> None:
        config = self.config
        state = self.state
        if config.fixed:
            return
        if overflowed:
            state.good_steps = 0
            state.overflows += 1
        else:
            state.good_steps += 1
        if overflowed and state.overflows >= config.hysteresis:
            state.scale = max(state.scale / 2, config.minimum)
        elif state.good_steps >= config.window:
            self.state = LossScaleState(state.scale * 2)
