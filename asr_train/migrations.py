"""Turns what an earlier release stored into today's form, on reading. No other file knows of releases.

Each function takes plain values as they were read from a file, and leaves today's form as it is. Values of the wrong
shape pass through, so that whoever checks them can name the mistake.
"""

import re
from typing import Any

Values = dict[str, Any]

# Settings that the first release lacked, with the values that describe what it did.
_FIRST_SECTIONS: dict[str, Values] = {
    "text": {"language": None},
    "tokenizer": {"grow": False},
    "data": {"max_valid_hours": None, "transcripts_beside": False},
    "checkpoint": {"final": "average"},
    "train": {"default_epochs": 50},
}
_FIRST_MODELS: dict[str, Values] = {
    "whisper": {
        "freeze_embeddings": False,
        "join_share": 0.0,
        "timestamp_share": 0.0,
        "split_seconds": None,
        "prompt_share": 0.0,
        "no_speech_share": 0.0,
        "decodable_targets": False,
    },
    "wav2vec2": {"mask_frame_rate": 100.0},
}
_LATER_DECODING: Values = {"hotwords": [], "hotword_weight": 1.0, "chunk_ms": None, "endpoint_ms": 1200}
LATER_MODEL_SETTINGS = (
    *_FIRST_MODELS["whisper"],
    *("language_map", "allowed_tokens", "mask_frame_rate", "transducer", "features", "streaming", "chunks"),
    "deep_subsampling",
)


def run_config(stored: Values) -> Values:
    """A run's config.yaml."""
    config = _with_todays_model_and_text(stored)
    for name, first in _FIRST_SECTIONS.items():
        section = config.get(name, {})
        if isinstance(section, dict):
            config[name] = first | section
    if isinstance(config["data"], dict):
        config["data"].pop("reader_version", None)
    return config


def model_metadata(stored: Values) -> Values:
    """A model folder's model.json."""
    return _with_todays_model_and_text(stored)


def checkpoint_identity(stored: Values) -> Values:
    """The `identity` in a checkpoint's meta.json, which holds a part of the run's config."""
    return _with_todays_model_and_text(stored)


def checkpoint_state(stored: Values) -> Values:
    """A checkpoint's state.json."""
    if "optimizer_steps" in stored:
        return _named_states(stored)
    start = stored.get("start")
    if start and "decoding" in start:
        return stored | {"start": start | {"decoding": _LATER_DECODING | start["decoding"]}}
    return stored


def without_later_decoding(decoding: Values) -> Values:
    """Decoding settings as they stand in the name of a teacher's stored transcripts."""
    return {key: value for key, value in decoding.items() if (key, value) not in _LATER_DECODING.items()}


def _with_todays_model_and_text(stored: Values) -> Values:
    values = dict(stored)
    if isinstance(values.get("model"), dict):
        values["model"] = _model_section(values["model"])
    if isinstance(values.get("text"), dict):
        values["text"] = _FIRST_SECTIONS["text"] | values["text"]
    return values


def _model_section(stored: Values) -> Values:
    model = _FIRST_MODELS.get(str(stored.get("family")), {}) | stored
    _name_the_features(model)
    return model


def _name_the_features(model: Values) -> None:
    """Replaces a Conformer's `features=auto` with the filterbanks that it stood for."""
    is_a_conformer = "macaron" in model  # a user's subclass has a family of another name
    if not is_a_conformer or model.get("features") != "auto":
        return
    transducer = model.get("transducer")
    if isinstance(transducer, dict) and transducer.get("width"):
        model["features"] = "sherpa"
    else:
        model["features"] = "kaldi"


def _named_states(record: Values) -> Values:
    """The states of checkpoint format 1, which kept all of them in one record."""
    progress = dict(record)
    states = {name: progress.pop(name, None) for name in ("scores", "loss_scale", "objective")}
    states["optimizer"] = {"updates": progress.pop("optimizer_steps")}
    states["progress"] = progress
    return states


def command_record(stored: Any) -> Any:
    """A run's command.json, in which a model's option may have had `_v2` at the end of its name."""
    if not isinstance(stored, dict) or not isinstance(stored.get("bundles"), dict):
        return stored
    bundles = {}
    for argument, settings in stored["bundles"].items():
        if re.fullmatch(r"model=(conformer|transducer)_(small|medium|large)_v2", argument):
            bundles[argument.removesuffix("_v2")] = settings
        else:
            bundles[argument] = settings
    return stored | {"bundles": bundles}


def missing_command_record(config: Values) -> Values:
    """The command.json that a run of the first release lacks.

    It lists the shipped files that such a run may have begun with and that have changed since, so that its command
    goes on with the run's own settings.
    """
    model = config.get("model")
    if not isinstance(model, dict):
        return {}
    family = model.get("family")
    arguments: list[str] = []
    if family in ("whisper", "wav2vec2", "speech_llm"):
        arguments = [f"model={family}"]
    elif family == "conformer" and not model.get("deep_subsampling"):
        arguments = _RETUNED_BY_WIDTH.get(str(model.get("width")), [])
    return {"bundles": {argument: {} for argument in arguments}}


_RETUNED_BY_WIDTH = {
    "144": ["model=conformer_small", "+exp=librispeech_5"],
    "256": ["model=conformer_medium", "+exp=aishell", "+exp=commonvoice", "+exp=librispeech_100"],
    "512": ["model=conformer_large", "+exp=librispeech_960"],
}
