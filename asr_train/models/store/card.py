"""The model card: a README.md in the Hugging Face Hub's format. It holds no path, ID or transcript."""

import re
from pathlib import Path
from typing import Any

import yaml

from asr_train.core.errors import duration
from asr_train.models.store.metadata import ModelMetadata
from asr_train.scoring.results import extent, telling_rates, title
from asr_train.storage.writing import replace_text

CARD = "README.md"

# By library: how a downloaded folder is used.
_USES = {
    "asr_train": "```bash\nasr-train transcribe FOLDER clip.wav\n```",
    "transformers": (
        "```python\nfrom transformers import pipeline\n\n"
        'print(pipeline("automatic-speech-recognition", "FOLDER")("clip.wav"))\n```'
    ),
    "peft": "Load the base model with transformers, and add these weights with `PeftModel.from_pretrained`.",
    **dict.fromkeys(
        ("onnx", "ctranslate2", "whisper.cpp", "sherpa-onnx"), "```bash\npython FOLDER/transcribe.py clip.wav\n```"
    ),
}


def write_card(folder: Path, metadata: ModelMetadata, library: str = "asr_train") -> None:
    bases = list(dict.fromkeys(name for name in metadata.sources.values() if _is_hub_name(name)))
    header = yaml.safe_dump(_front_matter(metadata, bases, library), sort_keys=False, allow_unicode=True)
    sections = [
        f"---\n{header}---",
        "# Speech recognition model",
        _origin(metadata, bases),
        "## Use",
        "FOLDER is a copy of this model, such as `hf download NAME --local-dir FOLDER` makes.",
        _USES[library],
        *(_needs(metadata) if library == "asr_train" else ()),
        *_scores(metadata.training, library),
        *_data(metadata.training),
        *_settings(metadata.training),
    ]
    replace_text(folder / CARD, "\n\n".join(sections) + "\n")


def _is_hub_name(source: str) -> bool:
    """A folder is recorded by its absolute path."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) is not None


def _front_matter(metadata: ModelMetadata, bases: list[str], library: str) -> dict[str, Any]:
    record = metadata.training
    labels = [each for corpus in record.get("data", ()) for each in corpus["languages"]]
    codes = (
        re.fullmatch(r"([a-z]{2,3})([-_]\w+)?", each.lower())
        for each in (*labels, metadata.model.get("language") or "")
    )
    fields: dict[str, Any] = {
        "library_name": library,
        "pipeline_tag": "automatic-speech-recognition",
        "language": sorted({code[1] for code in codes if code}),
        "base_model": bases,
        "tags": ["asr_train"],
    }
    final = record.get("scores", {}).get("final")
    if final and _has_those_scores(record["scores"], library):
        rates = [rate for rate in telling_rates(final) if final[rate] is not None]
        metrics = [{"type": rate, "name": title(rate), "value": round(final[rate], 2)} for rate in rates]
        dataset = {"name": f"The run's own validation set, of {extent(final)}", "type": "custom"}
        results = [{"task": {"type": fields["pipeline_tag"]}, "dataset": dataset, "metrics": metrics}]
        fields["model-index"] = metrics and [{"name": "Speech recognition model", "results": results}]
    return {key: value for key, value in fields.items() if value}


def _origin(metadata: ModelMetadata, bases: list[str]) -> str:
    if not metadata.training:
        if bases:
            return f"It is based on {' and '.join(bases)}."
        return "How it was trained is not on record."
    is_unnamed = metadata.training["loads_weights"] or len(bases) < len(set(metadata.sources.values()))
    start = " and ".join([*bases, *["weights from a local folder"] * is_unnamed]) or "random weights"
    steps = ", ".join(map(str, metadata.averaged_steps))
    weights = f"the average of the weights at steps {steps}" if "," in steps else f"the weights at step {steps}"
    return f"It was trained with asr_train, starting from {start}." + (f" These are {weights}." if steps else "")


def _needs(metadata: ModelMetadata) -> list[str]:
    needs = []
    if metadata.excluded or (metadata.left_in_sources and not all(map(_is_hub_name, metadata.sources.values()))):
        needs.append("Its frozen weights are not included. Name the model that they came from with `--weights-from`.")
    if Path(metadata.decoding.get("lm") or "").is_absolute():
        needs.append(
            "It decodes with a language model that is not included. Name one with `--lm`, or pass `--lm none`."
        )
    return needs


def _has_those_scores(scores: dict[str, Any], library: str) -> bool:
    """Only a greedy search is the same in another runtime."""
    return library == "asr_train" or scores["decoding"] == "greedy"


def _scores(record: dict[str, Any], library: str) -> list[str]:
    scores = record.get("scores")
    if not scores:
        what = "These weights have" if library == "asr_train" else "This export has"
        if record:
            return ["## Scores", f"{what} not been scored."]
        return []
    if not _has_those_scores(scores, library):
        return ["## Scores", f"This export has not been scored. The model's scores came from `{scores['decoding']}`."]
    rows = {
        label: scores[key] for key, label in (("start", "Before training"), ("final", "This model")) if key in scores
    }
    rates = telling_rates(*rows.values())
    final = scores["final"]
    cells = [
        [label, *("" if row[rate] is None else f"{row[rate]:.2f}" for rate in rates)] for label, row in rows.items()
    ]
    return [
        "## Scores",
        f"Percentages on the validation set of {extent(final)}, "
        "which also chose the weights, so other speech may give worse. A plain rate ignores case and punctuation. "
        f"The decoding was `{scores['decoding']}`.",
        _table(["", *map(title, rates)], cells),
        *([scores["summary"]] if "summary" in scores else []),
    ]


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
    """A user's name for a corpus or language must not act as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&!~:@$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(cell.split()))
