"""The defaults of a new run of a Conformer, which depend on whether its weights start random or trained."""

from pathlib import Path
from typing import Any

from asr_train.checkpoint.init_from import find_source
from asr_train.config.compose import Composed
from asr_train.config.settings import DEEP_SUBSAMPLING, Settings
from asr_train.core.errors import UserError
from asr_train.engine.deepspeed_json import states_the_updates
from asr_train.models.contract import ModelConfig
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.store.metadata import METADATA, read_metadata

_DECIDE_THE_METHOD = {"model", "model.family", "model.transducer.width", "objective", "objective.name"}
_HIGHEST_RATE = 1e-2
_TRANSDUCER = {"model.ctc_weight": 0.2, "model.transducer.width": 192}  # as in transducer_small_v2


def needs_plain_subsampling(values: Settings) -> bool:
    """Commands from before deep subsampling name no model, and must still fine-tune the models of their time."""
    if values.get(DEEP_SUBSAMPLING) is not True:
        return False
    is_plain = values.get("init_from.path") and not _stored_model(values["init_from.path"]).get("deep_subsampling")
    return values.get("model.separable_subsampling") is True or bool(is_plain)


def with_starting_defaults(command: Composed) -> Settings:
    """What the user has set, in an argument or a file, always stands."""
    values = command.values
    if values.get("model.family", ModelConfig.family) != ModelConfig.family:
        return values
    chosen = command.named.union(command.typed, *command.bundles.values())
    if "model.width" not in (chosen - command.base.keys) | command.named and _needs_the_plain_width(values):
        values = values | {"model.width": ConformerConfig.width}
    if values.get(DEEP_SUBSAMPLING) is True and "model.family" not in chosen and _wants_a_transducer(values):
        values = _TRANSDUCER | values
    defaults: Settings = {}
    if values.get("model.transducer.width"):  # DPO and GRPO train the CTC head, so that must be the one to decode
        trains_ctc = values.get("objective.name") in ("dpo", "grpo") and values.get("model.ctc_weight")
        defaults["decoding.method"] = "ctc_greedy" if trains_ctc else "transducer_beam"
    elif values.get("model.features", "auto") == "auto" and _follows_sherpas_features(values):
        values = values | {"model.features": "sherpa"}
    if not (values.get("init_from.path") or values.get("model.freeze")):  # Muon may find no matrix that is trained
        defaults |= _from_scratch(values, chosen)
    return values | {key: value for key, value in defaults.items() if key not in chosen}


def outdated_defaults(stored: Settings, typed: set[str]) -> set[str]:
    """The keys of a copied config that were chosen here, for something that the command changes."""
    if stored.get("model.family", ModelConfig.family) != ModelConfig.family:
        return set()
    keys = set()
    if stored.get("decoding.method") == "transducer_beam" and typed & _DECIDE_THE_METHOD:
        keys.add("decoding.method")
    has_new_source = typed & {"init_from.path", "objective.teacher"}
    if stored.get("model.features") == "sherpa" and has_new_source and _follows_sherpas_features(stored):
        keys.add("model.features")
    return keys


def _wants_a_transducer(values: Settings) -> bool:
    """For a command that names no model. One that is about CTC or a decoder keeps the heads that it had as released."""
    if values.get("model.ctc_weight") == 1 or values.get("model.transducer.width") == 0:
        return False
    if values.get("init_from.path"):
        return bool(_stored_model(values["init_from.path"]).get("transducer", {}).get("width"))
    if values.get("model.consistency_weight") and "model.ctc_weight" not in values:  # it was meant beside a weight of 1
        return False
    needs_others = values.get("model.decoder_layers") or values.get("decoding.method") in ("ctc_greedy", "ctc_beam")
    return not needs_others and values.get("objective.name") == "supervised"


def _follows_sherpas_features(values: Settings) -> bool:
    """A transducer has them. A model that takes its weights needs the same, and so does one that learns its logits."""
    path = values.get("init_from.path") or values.get("objective.teacher")
    source = _stored_model(path) if path else {}
    has_a_transducer = bool(source.get("transducer", {}).get("width"))
    return source.get("features") == "sherpa" or (source.get("features") == "auto" and has_a_transducer)


def _needs_the_plain_width(values: Settings) -> bool:
    """Released commands may name a count of heads, such as 6, that suits conformer_small's width alone."""
    heads = values.get("model.heads")
    width = values.get("model.width")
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


def _stored_model(path: object) -> dict[str, Any]:
    """Its settings. Bare weights have none."""
    try:
        source = find_source(str(path))
        folder = source.parent if source.is_file() else source
        if (folder / METADATA).is_file():
            return read_metadata(folder).model
        return {}
    except UserError:  # the run says so, and a resumed one may not need the source
        return {"deep_subsampling": True}
