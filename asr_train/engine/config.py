"""The settings that decide how a step is computed."""

from dataclasses import dataclass, field
from typing import Literal

from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Positive, Size, Whole
from asr_train.optim.config import OptimConfig

DtypeName = Literal["fp32", "bf16", "fp16"]
QUANTISED = ("int8", "nf4")


@dataclass(frozen=True)
class LossScaleConfig:
    fixed: Positive | None = None
    initial_power: Whole = 16
    window: Count = 1000
    hysteresis: Count = 2
    minimum: Positive = 1.0

    def __post_init__(self) -> None:
        if self.initial_power > 64 or self.minimum > 2**self.initial_power:
            raise UserError("loss_scale.initial_power must be at most 64, and give at least loss_scale.minimum.")


@dataclass(frozen=True)
class DeepSpeedConfig:
    """Null leaves a setting to the user's JSON, and then to DeepSpeed."""

    stage: Literal[0, 1, 2, 3] | None = None
    offload_optimizer: bool | None = None
    offload_param: bool | None = None
    reduce_bucket_size: Size | None = None
    allgather_bucket_size: Size | None = None
    prefetch_bucket_size: Size | None = None
    config: str | None = None

    def __post_init__(self) -> None:
        if not self.enabled and any(value is not None for value in vars(self).values()):
            raise UserError("deepspeed.* settings need an engine to act on. Choose one, such as deepspeed=zero2.")

    @property
    def enabled(self) -> bool:
        return self.stage is not None or self.config is not None


@dataclass(frozen=True)
class FsdpConfig:
    enabled: bool = False
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    param_dtype: DtypeName | None = None
    reduce_dtype: DtypeName | None = None

    def __post_init__(self) -> None:
        if not self.enabled and (
            self.cpu_offload or self.param_dtype or self.reduce_dtype or not self.reshard_after_forward
        ):
            raise UserError("fsdp.* settings need the engine to be on. Add fsdp=full.")


@dataclass(frozen=True)
class EngineConfig:
    """These are top-level keys of a run's config."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    auto_precision: bool = False
    use_fp16: bool = False
    use_bf16: bool = False
    weights_dtype: DtypeName | None = None
    frozen_dtype: Literal["fp32", "bf16", "fp16", "int8", "nf4"] | None = None
    loss_scale: LossScaleConfig = field(default_factory=LossScaleConfig)
    activation_checkpointing: bool = False
    compile: bool = False
    compile_backend: Literal["inductor", "aot_eager", "eager"] = "inductor"
    tf32: bool = True
    deterministic: bool = False
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    shard_inference: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.use_fp16 and self.use_bf16:
            raise UserError("use_fp16 and use_bf16 are both true. Set one of them to false.")
        if self.auto_precision and (self.use_fp16 or self.use_bf16):
            raise UserError("precision=auto and use_fp16 or use_bf16 both choose the precision. Keep one of them.")
        if self.deepspeed.enabled and self.fsdp.enabled:
            raise UserError("deepspeed and fsdp are both chosen. Keep one of them.")
        if self.frozen_dtype in QUANTISED and self.is_sharding:
            raise UserError(
                f"frozen_dtype={self.frozen_dtype} cannot be sharded. Remove deepspeed and fsdp, or use bf16."
            )
        if self.loss_scale != LossScaleConfig() and not (self.use_fp16 or self.auto_precision):
            raise UserError("loss_scale.* acts only with fp16. Set use_fp16=true, or remove it.")
        if self.compile_backend != "inductor" and not self.compile:
            raise UserError("compile_backend acts only with compile=true. Set that, or remove it.")

    @property
    def is_sharding(self) -> bool:
        """DeepSpeed and FSDP need a process group even for one process."""
        return self.deepspeed.enabled or self.fsdp.enabled


@dataclass(frozen=True)
class EngineSetup:
    config: EngineConfig
    precision: DtypeName
    grad_clip: float
    accumulation: int | str
    schedule: str = "constant"
    warmup_steps: int | str = 0
    max_steps: int | None = None

    @property
    def frozen_form(self) -> str:
        """The precision and any other dtype of a frozen model, by which its results are cached."""
        return "-".join(dict.fromkeys([self.precision, self.config.frozen_dtype or self.precision]))
