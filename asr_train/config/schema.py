"""The root schema, and the checks that span its sections."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from asr_train.checkpoint.config import CheckpointConfig, InitConfig
from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import Whole, build
from asr_train.data.config import DataConfig
from asr_train.data.formats import FORMATS
from asr_train.data.formats.patterns import data_files
from asr_train.data.formats.source import no_such_data
from asr_train.engine.config import EngineConfig
from asr_train.inference.config import DecodingConfig
from asr_train.models.families import model_config
from asr_train.objectives.config import MODEL_KEYS, objective_config
from asr_train.optim.schedule import ScheduleConfig
from asr_train.storage.stores import is_url
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import TokenizerConfig
from asr_train.training.config import TrainConfig


@dataclass(frozen=True)
class RunConfig(EngineConfig):
    output_dir: str = "exp/default"
    seed: Whole = 0
    resume: str = "auto"
    init_from: InitConfig = field(default_factory=InitConfig)
    model: Any = field(default_factory=dict)  # its dataclass depends on model.family
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    text: Normaliser = field(default_factory=Normaliser)
    data: DataConfig = field(default_factory=DataConfig)
    objective: Any = field(default_factory=dict)  # and this one's on objective.name
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        values = asdict(self)
        data = values["data"]
        order = ("valid_share", "max_valid_hours", "temperature", "step_seconds", "sort_pool", "shard_window")
        filters = ("min_seconds", "max_seconds", "min_tokens", "max_tokens")
        return {key: values[key] for key in ("seed", "model", "text")} | {
            "objective": {key: value for key, value in values["objective"].items() if key not in MODEL_KEYS},
            "tokenizer": {key: values["tokenizer"][key] for key in ("kind", "vocab_size")},
            "checkpoint": {key: values["checkpoint"][key] for key in ("metric", "valid_set", "excludes")},
            "data": {key: data[key] for key in order + filters}
            | {"weights": [corpus.weight for corpus in self.data.corpora("train").values()]}
            | {"augment": {key: value for key, value in data["augment"].items() if not key.endswith("_dir")}},
        }


def run_config(values: dict[str, Any]) -> RunConfig:
    config = build(RunConfig, values)
    return replace(config, model=model_config(config.model), objective=objective_config(config.objective))


def check_run(config: RunConfig) -> None:
    """What must hold for a run to start, beyond each section's own rules."""
    data = config.data
    if not config.output_dir.strip():
        raise UserError("output_dir is empty. Is a shell variable not set? Name the run's folder.")
    if not data.train:
        raise UserError("data.train is not set. Name the training data: data.train=PATH.")
    for split in ("train", "valid"):
        for corpus in data.corpora(split).values():
            try:
                data_files(corpus.path)
            except UserError as error:
                raise UserError(f"data.{split}: {error}") from error
            name = corpus.format or data.format
            if name not in (None, *FORMATS):
                raise UserError(f"data.format: there is no format '{name}'. {suggest(str(name), FORMATS)}")
    config.objective.check_complete()
    files = {
        "tokenizer.path": config.tokenizer.path,
        "decoding.lm": config.decoding.lm,
        "deepspeed.config": config.deepspeed.config,
        "data.audio_root": None if is_url(data.audio_root or "") else data.audio_root,
        "data.augment.noise_dir": data.augment.noise_dir,
        "data.augment.reverb_dir": data.augment.reverb_dir,
        "resume": None if config.resume in ("auto", "never") else config.resume,
    }
    for key, path in files.items():
        if path and not Path(path).exists():
            raise UserError(f"{key}: {no_such_data(path)}")
    valid_sets = data.corpora("train" if data.valid_share else "valid")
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
