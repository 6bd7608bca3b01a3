"""The defaults of a new run of a Conformer, which depend on whether its weights start random or trained."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr_train.checkpoint.init_from import find_source
from asr_train.core.errors import UserError
from asr_train.engine.deepspeed_json import states_the_updates
from asr_train.models.contract import ModelConfig
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.metadata import METADATA, read_metadata
from asr_train.run.compose import Composed, is_shipped
from asr_train.run.settings import DEEP_SUBSAMPLING, Settings, as_settings

_HIGHEST_RATE = 1e-2
# These head counts divide conformer_plain's width and not conformer_small's, and released commands may name them.
_SMALL_WIDTH, _HEADS_FOR_PLAIN = 128, (3, 6, 9, 12, 18, 24, 36, 72)
# What the shipped configs changed when they took up deep subsampling.
_RETUNED = (
    "deep_subsampling",
    "subsampling_channels",
    "separable_subsampling",
    "layers",
    "width",
    "feed_forward",
    "macaron",
    "kernel",
    "dropout",
    "specaugment",
)


def with_starting_defaults(command: Composed) -> Settings:
    """What the user has set, in an argument or a file, always stands."""
    values, own = command.values, command.named | command.typed
    if values.get("model.family", ModelConfig.family) != ModelConfig.family:
        return values
    own |= {key for bundle, settings in command.bundles.items() if not is_shipped(bundle) for key in settings}
    shipped = {key for bundle, settings in command.bundles.items() if is_shipped(bundle) for key in settings}
    if DEEP_SUBSAMPLING not in own and values.get("model.separable_subsampling") is True:
        values = values | {DEEP_SUBSAMPLING: False}  # only the plain kind can be separable
    if (
        "model.width" not in own
        and values.get("model.width") == _SMALL_WIDTH
        and values.get("model.heads") in _HEADS_FOR_PLAIN
    ):
        values = values | {"model.width": ConformerConfig.width}
    if not (source := values.get("init_from.path")):
        return values | _but(_from_scratch(values, own | shipped), own | shipped)
    if DEEP_SUBSAMPLING not in own and values.get(DEEP_SUBSAMPLING) is True:
        return values | _but(_settings_if_plain(str(source)), own)
    return values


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


def _settings_if_plain(path: str) -> Settings:
    """Shipped configs that now have deep subsampling once had the plain kind, and must still load such a model."""
    stored: dict[str, Any] = {}
    try:
        source = find_source(path)
        if (folder := source.parent if source.is_file() else source).joinpath(METADATA).is_file():
            stored = read_metadata(folder).model
    except UserError:  # the run says so, and a resumed one may not need the source
        return {}
    if stored.get("deep_subsampling"):
        return {}
    plain = asdict(ConformerConfig()) | stored
    return as_settings({"model": {name: plain[name] for name in _RETUNED}})


def _but(settings: Settings, keys: set[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
