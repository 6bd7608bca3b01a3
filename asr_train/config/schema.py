"""The root of the config's schema."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from asr_train.checkpoint.config import CheckpointConfig, InitConfig
from asr_train.core.schema import Whole, build
from asr_train.data.config import DataConfig
from asr_train.data.unlabelled import LabellingConfig
from asr_train.engine.config import EngineConfig
from asr_train.inference.config import DecodingConfig
from asr_train.models.families import model_config
from asr_train.objectives.config import MODEL_KEYS, objective_config
from asr_train.optim.schedule import ScheduleConfig
from asr_train.text.config import TextConfig
from asr_train.text.tokenizers import TokenizerConfig
from asr_train.training.config import TrainConfig

# The data settings that decide which clips each step has.
_ORDER_AND_FILTERS = (
    "valid_share",
    "max_valid_hours",
    "temperature",
    "step_seconds",
    "sort_pool",
    "shard_window",
    "min_seconds",
    "max_seconds",
    "min_tokens",
    "max_tokens",
)


@dataclass(frozen=True)
class RunConfig(EngineConfig):
    output_dir: str = "exp/default"
    seed: Whole = 0
    resume: str = "auto"
    init_from: InitConfig = field(default_factory=InitConfig)
    model: Any = field(default_factory=dict)  # its dataclass depends on model.family
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    text: TextConfig = field(default_factory=TextConfig)
    data: DataConfig = field(default_factory=DataConfig)
    labelling: LabellingConfig = field(default_factory=LabellingConfig)
    objective: Any = field(default_factory=dict)  # and this one's on objective.name
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        values = asdict(self)
        data = {key: values["data"][key] for key in _ORDER_AND_FILTERS}
        data["weights"] = [corpus.weight for corpus in self.data.corpora("train").values()]
        data["augment"] = {key: value for key, value in values["data"]["augment"].items() if not key.endswith("_dir")}
        labelling = {}
        if self.data.unlabelled:
            data["weights"] += [corpus.weight for corpus in self.data.corpora("unlabelled").values()]
            labelling = {"labelling": {key: values["labelling"][key] for key in ("rounds", "keep_share")}}
        return labelling | {
            "seed": self.seed,
            "model": values["model"],
            "text": values["text"],
            "objective": {key: value for key, value in values["objective"].items() if key not in MODEL_KEYS},
            "tokenizer": {key: values["tokenizer"][key] for key in ("kind", "vocab_size")},
            "checkpoint": {key: values["checkpoint"][key] for key in ("metric", "valid_set", "excludes")},
            "data": data,
        }


def run_config(values: dict[str, Any]) -> RunConfig:
    config = build(RunConfig, values)
    return replace(config, model=model_config(config.model), objective=objective_config(config.objective))
