"""Turns what an earlier release stored into today's form, on reading. No other file knows of releases.

Each function takes plain values as they were read from a file, and leaves today's form as it is. Values of the wrong
shape pass through, so that whoever checks them can name the mistake.
"""

import re
from typing import Any

import numpy as np

from asr_train.core.seeds import scramble

Values = dict[str, Any]

# Settings that the first release lacked, with the values that describe what it did.
_FIRST_SECTIONS: dict[str, Values] = {
    "text": {"language": None},
    "tokenizer": {"grow": False},
    "data": {"max_valid_hours": None, "transcripts_beside": False},
    "checkpoint": {"final": "average"},
    "train": {"default_epochs": 50},
}
_FIRST_WHISPER: Values = {
    "freeze_embeddings": False,
    "join_share": 0.0,
    "timestamp_share": 0.0,
    "split_seconds": None,
    "prompt_share": 0.0,
    "no_speech_share": 0.0,
    "decodable_targets": False,
}
# The same for the decoding settings that a checkpoint's first scores were made with.
_FIRST_DECODING: Values = {
    "hotwords": [],
    "hotword_weight": 1.0,
    "spellings": {},
    "chunk_ms": None,
    "endpoint_ms": 1200,
    "speech_detector": None,
}

# By family: what model format 1 stored as settings, though a run finds it out.
_STATE_KEYS = {"whisper": ("allowed_tokens",), "pretrained": ("clip_by_clip", "unused_weights", "new_rows")}
# These are settings too, and format 1 does not tell whether the user or the run chose them.
_SET_OR_FOUND = {"whisper": ("language",), "pretrained": ("language", "adapter")}

_FIRST_MASK_RATE = 100.0  # the frames a second by which the first release counted wav2vec2's time masks
_WAV2VEC2_RATE = 50.0  # the real one, of every published wav2vec2, HuBERT and WavLM


def run_config(stored: Values) -> Values:
    """Migrates a run's config.yaml."""
    config = _with_labels_as_given(_with_todays_sections(stored))
    for name, first in _FIRST_SECTIONS.items():
        section = config.get(name, {})
        if isinstance(section, dict):
            config[name] = first | section
    if isinstance(config["data"], dict):
        config["data"].pop("reader_version", None)
    return config


def model_metadata(stored: Values) -> Values:
    """Migrates a model folder's model.json."""
    metadata = _with_todays_sections(stored)
    if stored.get("format_version") == 1 and isinstance(stored.get("model"), dict):
        metadata["format_version"] = 2
        metadata["state"] = _state_among_settings(stored["model"])
        # Nothing says whether it was trained on speech or on other sounds, unless it began as a published model.
        decoding = stored.get("decoding", {})
        is_published = stored.get("revisions") or stored["model"].get("family") == "whisper"
        if not is_published and isinstance(decoding, dict):
            metadata["decoding"] = {"speech_detector": False} | decoding
    return metadata


def checkpoint_identity(stored: Values) -> Values:
    """Migrates the `identity` in a checkpoint's meta.json, which holds a part of the run's config."""
    return _with_labels_as_given(_with_todays_sections(stored))


def checkpoint_state(stored: Values) -> Values:
    """Migrates a checkpoint's state.json."""
    if "optimizer_steps" in stored:
        return _named_states(stored)
    start = stored.get("start")
    if start and "decoding" in start:
        return stored | {"start": start | {"decoding": _FIRST_DECODING | start["decoding"]}}
    return stored


def validation_row(stored: Values, metric: str) -> Values:
    """Migrates a validation's scores, which named no main rate. Those of the first release have no plain rates."""
    if "main_rate" in stored:
        return stored
    rate = metric
    if metric in ("auto", "loss"):
        plain = "plain_" if "plain_wer" in stored else ""
        rate = plain + ("wer" if stored[plain + "mer"] == stored[plain + "wer"] else "mer")
    return stored | {"main_rate": rate}


def checksum_in_checkpoint(meta: Any, file: str) -> int | None:
    """The CRC-32 of a file in a checkpoint's meta.json. In checkpoint format 1, files of weights hold none."""
    try:
        return meta["files"][file]["crc32"]
    except (KeyError, TypeError):
        return None


def may_read_data_differently(identity: Values) -> bool:
    """Whether a run began with the data readers of a release, which gave other results for some files."""
    return divided_each_corpus_alone(identity)


def divided_each_corpus_alone(identity: Values) -> bool:
    """Whether a release wrote the checkpoint with this `identity`. They kept no record of the rows held out.

    Such a run trains on all rows but `rows_held_out`, even on those that are in data.valid.
    """
    return "data" not in identity.get("fingerprint", {})


def rows_held_out(identity: Values, ids: np.ndarray, speakers: np.ndarray, seconds: float) -> np.ndarray:
    """A mask of the rows that the releases held out of a corpus, if they had a transcript.

    `ids` and `speakers` are the columns of its index, and `seconds` is its length.
    """
    share = identity["data"]["valid_share"]
    hours = identity["data"].get("max_valid_hours")
    if hours and share * seconds > 3600 * hours:
        share = 3600 * hours / seconds
    groups = np.where(speakers != 0, speakers, ids)
    if (groups == groups[0]).all():
        groups = ids
    _, group_of_row, sizes = np.unique(scramble(0, groups), return_inverse=True, return_counts=True)
    if not share or len(sizes) < 2:
        return np.zeros(len(ids), bool)
    last = np.abs(sizes.cumsum()[:-1] - share * len(ids)).argmin()
    return np.asarray(group_of_row <= last)


def resume_warning(identity: Values, step: int) -> str | None:
    """A warning for a run that cannot go on from this step as its release would have. None if it can.

    `identity` is that of the checkpoint's meta.json, before its migration.
    """
    model = identity.get("model")
    if not isinstance(model, dict) or model.get("family") != "wav2vec2":
        return None
    thaw_step = model.get("thaw_step")
    if not isinstance(thaw_step, int) or thaw_step <= step:
        return None
    return (
        f"This run has model.thaw_step={thaw_step}, a setting that is gone, so its encoder is trained from step "
        f"{step + 1} on. To keep it frozen for longer, start a new run from this checkpoint with init_from.path, "
        "and name the encoder in model.freeze."
    )


def _with_todays_sections(stored: Values) -> Values:
    values = dict(stored)
    if isinstance(values.get("model"), dict):
        values["model"] = _model_section(values["model"])
    objective = values.get("objective")
    if isinstance(objective, dict) and objective.get("name") == "supervised":
        values["objective"] = {"anchor_weight": 0.0} | objective
    if isinstance(values.get("text"), dict):
        values["text"] = _FIRST_SECTIONS["text"] | values["text"]
    return values


def _with_labels_as_given(values: Values) -> Values:
    """Adds `text.style`, which is a setting of runs and not of models."""
    text = values.get("text", {})
    if not isinstance(text, dict):
        return values
    return values | {"text": {"style": "given"} | text}


def _model_section(stored: Values) -> Values:
    family = str(stored.get("family"))
    model = {key: value for key, value in stored.items() if key not in _STATE_KEYS.get(family, ())}
    if family == "whisper":
        return _FIRST_WHISPER | model
    if family == "wav2vec2":
        return _wav2vec2(model)
    _name_the_features(model)
    return model


def _state_among_settings(model: Values) -> Values:
    family = str(model.get("family"))
    keys = _STATE_KEYS.get(family, ()) + _SET_OR_FOUND.get(family, ())
    return {key: model[key] for key in keys if model.get(key) is not None}


def _wav2vec2(stored: Values) -> Values:
    """Drops `thaw_step`, and folds `mask_frame_rate` into the number of time masks, so that the masks stay.

    A run that has passed its thaw step goes on as it would have. One that has not trains its encoder from the next
    step on, and gets `resume_warning`. Time warps, which are off by default, now span the same seconds as those of
    other models.
    """
    if "thaw_step" not in stored:  # both releases had it
        return stored
    model = dict(stored)
    del model["thaw_step"]
    rate = model.pop("mask_frame_rate", _FIRST_MASK_RATE)
    try:
        masks = model["specaugment"]["time_masks_per_second"] * _WAV2VEC2_RATE / (rate or _WAV2VEC2_RATE)
    except (KeyError, TypeError):
        return model
    model["specaugment"] = model["specaugment"] | {"time_masks_per_second": masks}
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
    if family == "whisper":
        arguments = ["model=whisper", "+exp=an4_whisper", "+exp=an4_teacher", "+exp=commonvoice_lora"]
    elif family in ("wav2vec2", "speech_llm"):
        arguments = [f"model={family}"]
    elif family == "conformer" and not model.get("deep_subsampling"):
        arguments = _RETUNED_BY_WIDTH.get(str(model.get("width")), [])
    return {"bundles": {argument: {} for argument in arguments}}


_RETUNED_BY_WIDTH = {
    "144": ["model=conformer_small", "+exp=librispeech_5"],
    "256": ["model=conformer_medium", "+exp=aishell", "+exp=commonvoice", "+exp=librispeech_100"],
    "512": ["model=conformer_large", "+exp=librispeech_960"],
}
