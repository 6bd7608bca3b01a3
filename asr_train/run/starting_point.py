"""The defaults of a new run of a Conformer, which depend on whether its weights start random or trained."""

from pathlib import Path

from asr_train.checkpoint.init_from import find_source
from asr_train.core.errors import UserError
from asr_train.engine.deepspeed_json import states_the_updates
from asr_train.models.contract import ModelConfig
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.metadata import METADATA, read_metadata
from asr_train.run.compose import Composed
from asr_train.run.settings import DEEP_SUBSAMPLING, Settings

_HIGHEST_RATE = 1e-2


def needs_plain_subsampling(values: Settings) -> bool:
    """Commands from before deep subsampling name no model, and must still fine-tune the models of their time."""
    if values.get(DEEP_SUBSAMPLING) is not True:
        return False
    source = values.get("init_from.path")
    return values.get("model.separable_subsampling") is True or bool(source and _is_plain(str(source)))


def with_starting_defaults(command: Composed) -> Settings:
    """What the user has set, in an argument or a file, always stands."""
    values = command.values
    if values.get("model.family", ModelConfig.family) != ModelConfig.family:
        return values
    chosen = command.named.union(command.typed, *command.bundles.values())
    if "model.width" not in (chosen - command.base.keys) | command.named and _needs_the_plain_width(values):
        values = values | {"model.width": ConformerConfig.width}
    if values.get("init_from.path") or values.get("model.freeze"):  # Muon may find no matrix that is trained
        return values
    return values | {key: value for key, value in _from_scratch(values, chosen).items() if key not in chosen}


def _needs_the_plain_width(values: Settings) -> bool:
    """Released commands may name a count of heads, such as 6, that suits conformer_small's width alone."""
    heads, width = values.get("model.heads"), values.get("model.width")
    if not (type(heads) is int and type(width) is int and heads > 0):
        return False
    is_the_default = values.get(DEEP_SUBSAMPLING) is True and width < ConformerConfig.width
    return is_the_default and width % (2 * heads) != 0 and ConformerConfig.width % (2 * heads) == 0


def _from_scratch(values: Settings, chosen: set[str]) -> Settings:
    json = values.get("deepspeed.config")
    if isinstance(json, str) and Path(json).is_file() and states_the_updates(json):
        return {}  # it describes AdamW, and is checked against AdamW's defaults
    # A rate that falls to 0 pays only at the planned end, which early stopping would not reach.
    defaults: Settings = {} if values.get("train.early_stopping_patience") else {"schedule.name": "linear"}
    if "optim.name" in chosen and values.get("optim.name") != "muon":
        return defaults
    width = values.get("model.width", ConformerConfig.width)
    rate = min(1 / width, _HIGHEST_RATE) if type(width) is int and width > 0 else _HIGHEST_RATE
    return defaults | {"optim.name": "muon", "optim.lr": float(f"{rate:.1g}"), "optim.weight_decay": 0.1}


def _is_plain(path: str) -> bool:
    try:
        source = find_source(path)
        folder = source.parent if source.is_file() else source
        return not ((folder / METADATA).is_file() and read_metadata(folder).model.get("deep_subsampling"))
    except UserError:  # the run says so, and a resumed one may not need the source
        return False
