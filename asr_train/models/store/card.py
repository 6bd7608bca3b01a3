"""The model card, a README.md in the Hugging Face Hub's format, and the record of training that it is made from.

Neither holds a path, an ID or a transcript.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from asr_train.core.errors import duration
from asr_train.core.prefixes import has_prefix
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.models.families import BUILT_IN
from asr_train.models.store.metadata import ModelMetadata
from asr_train.models.store.privacy import is_hub_name, is_place
from asr_train.scoring.error_rates import RATES
from asr_train.scoring.results import extent, telling_rates, title
from asr_train.storage.local_paths import is_label
from asr_train.storage.writing import replace_text

CARD = "README.md"

_OURS = "asr_train"
_PIPELINE = "automatic-speech-recognition"
_BY_SCRIPT = "```bash\npython FOLDER/transcribe.py clip.wav\n```"
_IN_A_PIPELINE = (
    "transformers' `pipeline` takes the folder too, but without that program's speech detector, loop guard and "
    "decoding settings."
)
# By library: how a downloaded folder is used. Any other export has an example program.
_USES = {
    _OURS: "```bash\nasr-train transcribe FOLDER clip.wav\n```",
    "transformers": f"{_BY_SCRIPT}\n\n{_IN_A_PIPELINE}",
    "peft": f"{_BY_SCRIPT}\n\nOr load the base model, and add these weights with `PeftModel.from_pretrained`.",
}
# The settings under these keys are recorded if they are numbers.
_NUMERIC_SETTINGS = (
    "seed",
    "model",
    "objective",
    "tokenizer",
    "text",
    "optim",
    "schedule",
    "data.augment",
    "data.step_seconds",
    "train.max_steps",
    "train.max_epoch",
    "train.grad_clip",
)
# Any other setting that takes text may name a file, or code of the user's.
_TEXT_SETTINGS = (
    "model.language",
    "model.task",
    "model.window",
    "objective.name",
    "tokenizer.kind",
    "text.unicode",
    "text.case",
    "optim.name",
    "schedule.name",
    "schedule.warmup_steps",
    "checkpoint.metric",
)
_SCORES = [*RATES, "main_rate", "plain_references", "utterances", "missing", "words"]


def training_record(
    settings: dict[str, Any], data: DataConfig, corpora: list[Corpus], language: str | None
) -> dict[str, Any]:
    """What a model records of its data and settings. `settings` is the run's config, by dotted key."""
    described = []
    entries = [entry for role in ("train", "unlabelled", "keep") for entry in data.corpora(role).values()]
    for entry, corpus in zip(entries, corpora, strict=True):
        languages = {each or language for each in corpus.index.meta["languages"]}
        described.append(
            {
                "name": _public_name(entry.name),  # the corpus's own name may come from a path
                "utterances": len(corpus),
                "seconds": round(corpus.seconds, 1),
                "languages": sorted(filter(None, languages)),
            }
        )
        if corpus.is_model_labelled:
            described[-1]["name"] = f"{described[-1]['name'] or 'Speech'} (model-labelled)"
    family = settings["model.family"]
    if family not in BUILT_IN:
        family = "a class of its own"
    unused = _unused_settings(settings)
    public = {key: value for key, value in settings.items() if _is_public(key, value) and not key.startswith(unused)}
    return {
        "loads_weights": bool(settings["init_from.path"]),
        "data": described,
        "settings": {"model.family": family} | public,
    }


def _public_name(name: str | None) -> str | None:
    """The name that the user gave a corpus, unless that is its path or URL."""
    if is_place(name):
        return None
    return name


def scores_record(result: dict[str, Any], decoding: dict[str, Any]) -> dict[str, Any]:
    """What a model records of its run's result. It has no scores if the run was validated on what it trained on."""
    record = {}
    if result.get("start_share"):
        record["start_share"] = result["start_share"]
    scores: dict[str, Any] = {}
    for when in ("start", "final"):
        if when in result:
            scores[when] = {key: result[when][key] for key in _SCORES if key in result[when]}
    if not scores or not result.get("held_out", True):
        return record
    scores["decoding"] = describe_decoding(decoding)
    if "summary" in result:
        scores["summary"] = result["summary"]
    return record | {"scores": scores}


def describe_decoding(decoding: dict[str, Any]) -> str:
    method: str = decoding["method"]
    if decoding["lm"]:
        method += " with a language model"
    if decoding["hotwords"]:
        method += " with hotwords"
    if decoding["chunk_ms"]:
        method += f" in chunks of {decoding['chunk_ms']} ms"
    return method


def _unused_settings(settings: dict[str, Any]) -> tuple[str, ...]:
    """The beginnings of the keys that have had no effect."""
    unused = ["tokenizer.grow"]
    if not settings["data.augment.noise_dir"]:
        unused.append("data.augment.noise")
    if not settings["data.augment.reverb_dir"]:
        unused.append("data.augment.reverb")
    if not settings.get("model.transducer.width"):
        unused.append("model.transducer")
    if not settings.get("model.streaming"):
        unused += ["model.chunks", "model.streaming"]
    return tuple(unused)


def _is_public(key: str, value: Any) -> bool:
    if key in _TEXT_SETTINGS:
        return value is not None
    values = value if isinstance(value, list) else [value]
    is_numeric = bool(values) and all(isinstance(each, int | float) for each in values)
    return is_numeric and has_prefix(key, _NUMERIC_SETTINGS)


def write_card(folder: Path, metadata: ModelMetadata, library: str = _OURS) -> None:
    bases = list(dict.fromkeys(name for name in metadata.sources.values() if is_hub_name(name)))
    is_stock_too = library == _OURS and (folder / "config.json").exists()
    fields = _front_matter(metadata, bases, "transformers" if is_stock_too else library)
    header = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
    sections = [
        f"---\n{header}---",
        "# Speech recognition model",
        _origin(metadata, bases),
        "## Use",
        "FOLDER is a copy of this model, such as `hf download NAME --local-dir FOLDER` makes.",
        _USES.get(library, _BY_SCRIPT),
    ]
    if is_stock_too:
        sections.append(_IN_A_PIPELINE)
    if library == _OURS:
        sections += _needs(metadata)
    sections += _texts_held(folder, metadata)
    if metadata.training:
        sections += _scores(metadata.training, library)
        sections += _data(metadata.training)
        sections += _settings(metadata.training)
    replace_text(folder / CARD, "\n\n".join(sections) + "\n")


def _front_matter(metadata: ModelMetadata, bases: list[str], library: str) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "library_name": library,
        "pipeline_tag": _PIPELINE,
        "language": _language_codes(metadata),
        "base_model": bases,
        "tags": [_OURS],
        "model-index": _model_index(metadata.training.get("scores", {})),
    }
    return {key: value for key, value in fields.items() if value}


def _language_codes(metadata: ModelMetadata) -> list[str]:
    labels = [each for corpus in metadata.training.get("data", ()) for each in corpus["languages"]]
    labels.append(metadata.language or "")
    matches = [re.fullmatch(r"([a-z]{2,3})([-_]\w+)?", label.lower()) for label in labels]
    return sorted({match[1] for match in matches if match})


def _model_index(scores: dict[str, Any]) -> list[dict[str, Any]]:
    final = scores.get("final")
    if not final:
        return []
    rates = [rate for rate in telling_rates(final) if final[rate] is not None]
    if not rates:
        return []
    metrics = [{"type": rate, "name": title(rate), "value": round(final[rate], 2)} for rate in rates]
    dataset = {"name": f"The run's own validation set, of {extent(final)}", "type": "custom"}
    results = [{"task": {"type": _PIPELINE}, "dataset": dataset, "metrics": metrics}]
    return [{"name": "Speech recognition model", "results": results}]


def _origin(metadata: ModelMetadata, bases: list[str]) -> str:
    if not metadata.training:
        if bases:
            return f"It is based on {' and '.join(bases)}."
        return "How it was trained is not on record."
    starts = list(bases)
    if metadata.training["loads_weights"] or len(bases) < len(set(metadata.sources.values())):
        starts.append("weights from a local folder")
    text = f"It was trained with asr_train, starting from {' and '.join(starts) or 'random weights'}."
    if metadata.averaged_steps == [0]:
        return text + " Nothing that was trained beat the starting model, so these are its weights."
    steps = [step for step in metadata.averaged_steps if step]
    if len(steps) == 1:
        text += f" These are the weights at step {steps[0]}."
    elif steps:
        text += f" These are the average of the weights at steps {', '.join(map(str, steps))}."
    share = metadata.training.get("start_share")
    if share and 0 in metadata.averaged_steps:
        text += f" They are mixed with {share:.0%} of the starting model's, so that it keeps what it knew."
    return text


def _needs(metadata: ModelMetadata) -> list[str]:
    needs = []
    if metadata.excluded or (metadata.left_in_sources and not all(map(is_hub_name, metadata.sources.values()))):
        needs.append("Its frozen weights are not included. Name the model that they came from with `--weights-from`.")
    lm = metadata.decoding.get("lm") or ""
    if is_label(lm) or Path(lm).is_absolute():
        needs.append(
            "It decodes with a language model that is not included. Name one with `--lm`, or pass `--lm none`."
        )
    return needs


def _texts_held(folder: Path, metadata: ModelMetadata) -> list[str]:
    held = []
    if any(folder.glob("lm.*")):
        held.append("It holds a language model, from which much of the text that it was made of can be read.")
    if metadata.decoding.get("hotwords") or metadata.decoding.get("spellings"):
        held.append("It holds a list of terms, as plain text.")
    return held


def _scores(record: dict[str, Any], library: str) -> list[str]:
    scores = record.get("scores")
    if not scores:
        what = "These weights have" if library == _OURS else "This export has"
        return ["## Scores", f"{what} not been scored."]
    labels = {"start": "Before training", "final": "This model"}
    rows = {label: scores[key] for key, label in labels.items() if key in scores}
    rates = telling_rates(*rows.values())
    cells = [[label] + [_percentage(row[rate]) for rate in rates] for label, row in rows.items()]
    sections = [
        "## Scores",
        f"Percentages on the validation set of {extent(scores['final'])}, "
        "which also chose the weights, so other speech may give worse. A plain rate ignores case and punctuation. "
        f"The decoding was `{scores['decoding']}`.",
        _table(["", *map(title, rates)], cells),
    ]
    if "summary" in scores:
        sections.append(scores["summary"])
    return sections


def _percentage(rate: float | None) -> str:
    if rate is None:
        return ""
    return f"{rate:.2f}"


def _data(record: dict[str, Any]) -> list[str]:
    rows = [
        [
            each["name"] or f"Corpus {number}",
            f"{each['utterances']:,}",
            duration(each["seconds"]),
            ", ".join(each["languages"]),
        ]
        for number, each in enumerate(record.get("data", ()), 1)
    ]
    if rows:
        return ["## Training data", _table(["", "Utterances", "Audio", "Languages"], rows)]
    return []


def _settings(record: dict[str, Any]) -> list[str]:
    rows = [[key, str(value)] for key, value in record.get("settings", {}).items()]
    if rows:
        return ["## Settings", _table(["Setting", "Value"], rows)]
    return []


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(map(_as_text, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _as_text(cell: str) -> str:
    """Escapes a cell, so that a user's name for a corpus or language cannot act as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&!~:@$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(cell.split()))
