"""The table of export formats, and which of them take a given model. A new format is an `Exporter` and a line here.

This module imports no torch, so that the command line can list the formats at once.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, fields
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple

from asr_train.core.errors import UserError, suggest

if TYPE_CHECKING:
    from asr_train.export.base import Exporter
    from asr_train.models.contract import Recogniser


class Format(NamedTuple):
    runtime: str
    exporter: str  # as module:class, within this package
    options: tuple[str, ...] = ()  # those of `ExportOptions` that it takes


FORMATS = {
    "hf": Format("transformers", "hugging_face:TransformersExporter", ("adapter",)),
    "onnx": Format("onnxruntime", "onnx:OnnxExporter"),
    "ct2": Format("faster-whisper", "ct2:Ct2Exporter"),
    "ggml": Format("whisper.cpp", "ggml:GgmlExporter"),
    "sherpa": Format("sherpa-onnx", "sherpa:SherpaExporter", ("chunk_ms", "int8", "check_on")),
}
_ADAPTER = "hugging_face:AdapterExporter"


@dataclass(frozen=True)
class ExportOptions:
    adapter: bool = False  # writes the LoRA adapter alone instead of merging it
    chunk_ms: int | Literal["none"] | None = None  # by default, a model that can stream does
    int8: bool = False
    check_on: str | None = None  # data with speech; by default, those of the model's run

    def __post_init__(self) -> None:
        is_size = isinstance(self.chunk_ms, int) and 0 < self.chunk_ms <= 60_000
        if not is_size and self.chunk_ms not in (None, "none"):
            raise UserError(f"chunk_ms is {self.chunk_ms!r}, but must be a whole number from 1 to 60000, or 'none'.")


def exporter_for(name: str, options: ExportOptions) -> Exporter:
    """Returns the exporter of a format, and refuses the options that it does not take."""
    if name not in FORMATS:
        raise UserError(f"There is no export format '{name}'. {suggest(str(name), FORMATS)}")
    for option in fields(options):
        if getattr(options, option.name) and option.name not in FORMATS[name].options:
            takers = [other for other, entry in FORMATS.items() if option.name in entry.options]
            raise UserError(f"--{option.name.replace('_', '-')} goes with --format {' or '.join(takers)}.")
    if options.adapter:
        return _load(_ADAPTER, f"--format {name} --adapter")
    return _load(FORMATS[name].exporter, f"--format {name}")


def require_possible(exporter: Exporter, model: Recogniser, head: str) -> None:
    """Refuses a model that this exporter cannot write, and names the formats that can."""
    obstacle = exporter.obstacle(model, head)
    if not obstacle:
        return
    message = f"{exporter.flags} cannot export this model: {obstacle}."
    possible = [flags for flags, other in _obstacles(model, head).items() if not other]
    if possible:
        message += f" Use {' or '.join(possible)}."
    raise UserError(message)


def describe_exports(model: Recogniser) -> str:
    """Says which formats will take this model, and why the others will not. Training says so before its first step."""
    first_head = next(iter(model.named_heads()), "")
    by_obstacle = defaultdict(list)
    for flags, obstacle in _obstacles(model, first_head).items():
        by_obstacle[obstacle].append(flags)
    possible = " or ".join(by_obstacle.pop(None, []))
    sentences = [f"Export: {possible or 'none is possible'}."]
    sentences += [f"Not {' or '.join(flags)}: {obstacle}." for obstacle, flags in by_obstacle.items()]
    return " ".join(sentences)


def _obstacles(model: Recogniser, head: str) -> dict[str, str | None]:
    """Maps the flags of each export that is worth a mention for this model to why it would refuse, or to None."""
    exporters = [exporter_for(name, ExportOptions()) for name in FORMATS]
    exporters.append(exporter_for("hf", ExportOptions(adapter=True)))
    return {each.flags: each.obstacle(model, head) for each in exporters if each.concerns(model)}


def _load(path: str, flags: str) -> Exporter:
    module, name = path.split(":")
    exporter: Exporter = getattr(import_module(f"asr_train.export.{module}"), name)(flags)
    return exporter
