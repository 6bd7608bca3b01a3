"""The functions that config files call to derive one setting from others, as in ${asr.if:A,B,C}.

Their arguments have not been checked yet. A wrong one gives the fallback, so that the schema can name the mistake.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asr_train.checkpoint.layout import find_source
from asr_train.core.errors import UserError
from asr_train.engine.deepspeed_json import stated_warmup
from asr_train.models.store.metadata import METADATA, read_metadata

_HIGHEST_RATE = 1e-2


def stored_model_section(path: object) -> dict[str, Any]:
    """The model settings of a run, checkpoint or model folder. Bare weights have none, nor has a missing source."""
    if not isinstance(path, str) or not path:
        return {}
    try:
        folder = find_source(path)
        if folder.is_file():
            folder = folder.parent
        if not (folder / METADATA).is_file():
            return {}
        return read_metadata(folder).model
    except UserError:  # a new run reports it when it loads the weights, and a resumed one may not need them
        return {}


def _if(condition: Any, then: Any, otherwise: Any) -> Any:
    if condition:
        return then
    return otherwise


def _case(value: Any, cases: Mapping[str, Any], otherwise: Any) -> Any:
    return cases.get(str(value), otherwise)


def _at_most(most: int, value: Any) -> int:
    if type(value) is int and 0 < value < most:
        return value
    return most


def _rate_for_width(width: Any) -> float:
    """Muon's peak rate: 1 / width, to one digit."""
    if type(width) is not int or width <= 0:
        return _HIGHEST_RATE
    rate = min(1 / width, _HIGHEST_RATE)
    return float(f"{rate:.1g}")


def _features_of(source: Any, teacher: Any, otherwise: str) -> str:
    """The filterbanks of the starting model, or else of the teacher. Weights and logits suit no others."""
    features = stored_model_section(source or teacher).get("features")
    if features in ("kaldi", "sherpa"):
        return str(features)
    return otherwise


def _deepspeed_warmup(path: Any, otherwise: Any) -> Any:
    if not isinstance(path, str) or not Path(path).is_file():
        return otherwise
    try:
        steps = stated_warmup(path)
    except UserError:  # the engine reports it
        return otherwise
    if steps is None:
        return otherwise
    return steps


RESOLVERS: dict[str, Any] = {
    "asr.if": _if,
    "asr.case": _case,
    "asr.at_most": _at_most,
    "asr.rate_for_width": _rate_for_width,
    "asr.features_of": _features_of,
    "asr.deepspeed_warmup": _deepspeed_warmup,
}
