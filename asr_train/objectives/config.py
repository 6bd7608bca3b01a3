"""The `objective` settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import Fraction, NonNegative, Positive, Range, Repeats, Share, build

Several = Annotated[int, Range("a whole number from 2 to 1000", 2, 1000)]
PositiveShare = Annotated[float, Range("a number above 0, and at most 1", 1e-9, 1)]

# These settings may change on resume, because the weights of the models that they name are compared instead.
MODEL_KEYS = ("teacher", "reference", "trust_code")


@dataclass(frozen=True)
class ObjectiveConfig:
    name: str = "supervised"

    builder: ClassVar[str]

    def check_complete(self) -> None:
        """Refuses to start a run without a setting that has no default."""


@dataclass(frozen=True)
class SupervisedConfig(ObjectiveConfig):
    anchor_weight: NonNegative | Literal["auto"] = "auto"

    builder = "asr_train.objectives.anchor:SupervisedBuilder"


@dataclass(frozen=True)
class DistillConfig(ObjectiveConfig):
    teacher: str | None = None
    targets: Literal["auto", "logits", "transcripts"] = "auto"
    weight: PositiveShare = 0.5
    temperature: Positive = 1.0
    min_confidence: Share = 0.0
    language: str | None = None
    trust_code: bool = False

    builder = "asr_train.objectives.distill:DistillBuilder"

    def check_complete(self) -> None:
        if not self.teacher:
            raise UserError(
                "objective=distill needs a teacher. Set objective.teacher to a model folder or a Hugging Face name."
            )


@dataclass(frozen=True)
class PolicyConfig(ObjectiveConfig):
    reference: str | None = None  # by default the starting weights
    head: str = "auto"  # or the name of one of the model's heads
    trust_code: bool = False


@dataclass(frozen=True)
class DpoConfig(PolicyConfig):
    beta: Positive = 0.1
    label_smoothing: Annotated[float, Range("a number from 0 to below 0.5", 0, 0.499)] = 0.0
    ipo: bool = False
    supervised_weight: NonNegative = 0.0
    pairs: Literal["auto", "manifest", "model"] = "auto"
    beam: Several = 4

    builder = "asr_train.objectives.dpo:DpoBuilder"

    def __post_init__(self) -> None:
        if self.ipo and self.label_smoothing:
            raise UserError("objective.label_smoothing has no meaning with objective.ipo=true. Keep one of them.")
        if self.pairs == "manifest" and self.beam != DpoConfig.beam:
            raise UserError("objective.beam finds the model's own hypotheses, but objective.pairs=manifest. Keep one.")


@dataclass(frozen=True)
class GrpoConfig(PolicyConfig):
    group: Several = 8
    temperature: Positive = 1.0
    top_p: PositiveShare = 1.0
    updates: Repeats = 2  # steps that learn from each set of samples
    clip: Fraction = 0.2
    kl_weight: NonNegative = 0.04
    reward: str = "wer"

    builder = "asr_train.objectives.grpo:GrpoBuilder"

    def __post_init__(self) -> None:
        if self.reward not in ("wer", "cer") and ":" not in self.reward:
            raise UserError(f"objective.reward is '{self.reward}', but must be wer, cer or your own module:function.")
        if self.updates == 1 and self.clip != GrpoConfig.clip:
            raise UserError("objective.clip acts from the second update on a set of samples. Raise objective.updates.")


CONFIGS: dict[str, type[ObjectiveConfig]] = {
    "supervised": SupervisedConfig,
    "distill": DistillConfig,
    "dpo": DpoConfig,
    "grpo": GrpoConfig,
}


def objective_config(values: Any) -> ObjectiveConfig:
    if not isinstance(values, Mapping):
        raise UserError(f"objective is {values!r}, but must be a mapping. Choose one with objective=supervised.")
    name = str(values.get("name", "supervised"))
    if name not in CONFIGS:
        raise UserError(f"objective.name: there is no objective '{name}'. {suggest(name, CONFIGS)}")
    for key in values.keys() - CONFIGS[name].__dataclass_fields__.keys():
        owners = [other for other, kind in CONFIGS.items() if key in kind.__dataclass_fields__]
        if owners:
            raise UserError(
                f"objective.{key} has no effect with objective={name}. It belongs to {' and '.join(owners)}."
            )
    return build(CONFIGS[name], values, "objective")
