"""What a model records of its training, for its card. Nothing here may be a path, an ID or a transcript."""

from dataclasses import asdict
from typing import Any

from asr_train.config.schema import RunConfig
from asr_train.config.settings import is_under
from asr_train.core.schema import flatten
from asr_train.data.corpus import Corpus
from asr_train.models.families import BUILT_IN
from asr_train.scoring.error_rates import PLAIN, UNITS

_SECTIONS = ("seed", "model", "objective", "tokenizer", "text", "optim", "schedule", "data.augment")
_MORE = ("data.step_seconds", "train.max_steps", "train.max_epoch", "train.grad_clip", "checkpoint.metric")
# Any other setting that takes text may name a file, or code of the user's.
_WORDS = (
    *("model.language", "model.task", "model.window", "objective.name", "tokenizer.kind", "text.unicode", "text.case"),
    *("optim.name", "schedule.name", "schedule.warmup_steps", "checkpoint.metric"),
)
_SCORES = (*UNITS, *(PLAIN + rate for rate in UNITS), "utterances", "words")


def training_record(config: RunConfig, corpora: list[Corpus]) -> dict[str, Any]:
    entries = config.data.corpora("train").values()
    language = getattr(config.model, "language", None)
    data = [
        {
            "name": entry.name,  # the default name comes from a path
            "utterances": len(corpus),
            "seconds": round(corpus.seconds, 1),
            "languages": sorted(filter(None, {each or language for each in corpus.index.meta["languages"]})),
        }
        for entry, corpus in zip(entries, corpora, strict=True)
    ]
    family = config.model.family if config.model.family in BUILT_IN else "a class of its own"
    unused = _unused(config)
    settings = {
        key: value
        for key, value in flatten(asdict(config)).items()
        if _is_public(key, value) and not key.startswith(unused)
    }
    return {"loads_weights": bool(config.init_from.path), "data": data, "settings": {"model.family": family} | settings}


def scores_record(outcome: dict[str, Any], decoding: dict[str, Any]) -> dict[str, Any]:
    scores = {when: {key: outcome[when][key] for key in _SCORES} for when in ("start", "final") if when in outcome}
    method = decoding["method"] + (" with a language model" if decoding["lm"] else "")
    method += " with hotwords" * bool(decoding.get("hotwords"))
    method += f" in chunks of {decoding['chunk_ms']} ms" if decoding.get("chunk_ms") else ""
    words = {"decoding": method} | {key: outcome[key] for key in ("summary",) if key in outcome}
    if scores:
        return {"scores": scores | words}
    return {}


def _unused(config: RunConfig) -> tuple[str, ...]:
    """How the keys begin that have had no effect."""
    augment = config.data.augment
    lacking = {"noise": not augment.noise_dir, "reverb": not augment.reverb_dir}
    off = {
        "model.transducer": not getattr(getattr(config.model, "transducer", None), "width", 0),
        **dict.fromkeys(("model.chunks", "model.streaming"), not getattr(config.model, "streaming", False)),
    }
    return ("tokenizer.grow", *(f"data.augment.{kind}" for kind in lacking if lacking[kind]), *filter(off.get, off))


def _is_public(key: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    is_numeric = bool(values) and all(isinstance(each, int | float) for each in values)
    return value is not None and (key in _WORDS or (is_numeric and is_under(key, (*_SECTIONS, *_MORE))))
