"""The table of export formats: what each one carries of a model's decoding, and which of them take a given model.

A new format is an `Exporter` and a line here. This module imports no torch, so that the command line can list the
formats at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from asr_train.core.errors import UserError, suggest
from asr_train.inference.methods import METHODS, heads_used

if TYPE_CHECKING:
    from asr_train.export.base import Exporter
    from asr_train.inference.config import DecodingConfig
    from asr_train.models.contract import Recogniser


class Format(NamedTuple):
    """Besides what it lists, every format's program has the speech detector, the language and the loop guard."""

    runtime: str
    exporter: str  # as module:class, within this package
    takes: tuple[str, ...]  # of `MODELS`
    methods: tuple[str, ...] = ("greedy",)  # with their own settings, such as the beam
    carries: Mapping[str, tuple[str, ...]] = {}  # for keys of `EXTRAS`: the heads for which it has them
    options: tuple[str, ...] = ()  # those of `_OF_SOME_FORMATS` that it takes
    lacks: str = ""  # what else of the model's decoding its program does otherwise


# The decoding settings that a format may lack, with their names in messages. `--KEY none` leaves one out.
EXTRAS = {"lm": "a language model", "hotwords": "hotwords", "chunk_ms": "a chunk size"}

MODELS = {
    "conformer": "A Conformer without experts",
    "wav2vec2": "wav2vec2, HuBERT, WavLM",
    "whisper": "Whisper",
    "parakeet": "Parakeet: TDT, RNN-T, CTC",
    "nemotron": "Nemotron's streaming models",
    "pretrained": "Any other `model=pretrained`",
}

_GREEDY = ("greedy", "ctc_greedy")
_BY_FRAME = ("ctc", "transducer")
FORMATS = {
    "hf": Format(
        "transformers",
        "hugging_face:TransformersExporter",
        ("wav2vec2", "whisper", "parakeet", "nemotron", "pretrained"),
        (*_GREEDY, "ctc_beam", "transducer_beam", "attention_beam"),
        {"hotwords": (*_BY_FRAME, "decoder"), "lm": _BY_FRAME},
        ("adapter",),
        "`attention_beam` is the runtime's own",
    ),
    "onnx": Format(
        "onnxruntime",
        "onnx:OnnxExporter",
        ("conformer", "wav2vec2"),
        (*_GREEDY, "ctc_beam", "transducer_beam"),
        {"hotwords": _BY_FRAME, "lm": _BY_FRAME},
        ("int8",),
    ),
    "ct2": Format(
        "faster-whisper",
        "ct2:Ct2Exporter",
        ("whisper",),
        ("greedy", "attention_beam"),
        {"hotwords": ("decoder",)},
        ("int8",),
        "`attention_beam` is the runtime's own",
    ),
    "ggml": Format(
        "whisper.cpp",
        "ggml:GgmlExporter",
        ("whisper",),
        carries={"hotwords": ("decoder",)},
        options=("int8",),
        lacks="It computes in half precision, and suppresses its own list of signs",
    ),
    "sherpa": Format(
        "sherpa-onnx",
        "sherpa:SherpaExporter",
        ("conformer", "wav2vec2", "whisper", "parakeet", "nemotron"),
        (*_GREEDY, "transducer_beam"),
        {"hotwords": ("transducer",), "chunk_ms": ("transducer",)},
        ("chunk_ms", "int8", "language"),
        "`transducer_beam` and the features of Parakeet, Nemotron and Whisper are the runtime's own. Parakeet leans to "
        "no script. Nemotron is greedy, without hotwords",
    ),
    "onnx-asr": Format(
        "onnx-asr and transformers.js",
        "onnx_asr:OnnxAsrExporter",
        ("whisper", "parakeet"),
        _GREEDY,
        options=("int8", "language"),
        lacks="Parakeet leans to no script. transformers.js takes only Whisper",
    ),
    "nemo": Format("NeMo", "nemo:NemoExporter", ("parakeet",), _GREEDY, lacks="It leans to no script"),
}
_ADAPTER = "hugging_face:AdapterExporter"
_OF_SOME_FORMATS = ("adapter", "chunk_ms", "int8", "language")


@dataclass(frozen=True)
class ExportOptions:
    adapter: bool = False  # writes the LoRA adapter alone instead of merging it
    chunk_ms: int | Literal["none"] | None = None  # by default, a model that can stream does so in sherpa-onnx
    int8: bool = False
    check_on: str | None = None  # data with speech; by default, those of the model's run
    method: str | None = None  # in the place of the stored one
    lm: Literal["none"] | None = None
    hotwords: Literal["none"] | None = None
    language: str | None = None  # to whose script a Parakeet is held

    def __post_init__(self) -> None:
        is_size = isinstance(self.chunk_ms, int) and 0 < self.chunk_ms <= 60_000
        if not is_size and self.chunk_ms not in (None, "none"):
            raise UserError(f"chunk_ms is {self.chunk_ms!r}, but must be a whole number from 1 to 60000, or 'none'.")
        for key in ("lm", "hotwords"):
            if getattr(self, key) not in (None, "none"):
                raise UserError(f"In an export, {key} can only be 'none'. `evaluate --save-decoding` stores others.")

    @property
    def decoding_changes(self) -> dict[str, Any]:
        """What replaces the model's stored decoding settings."""
        return {key: getattr(self, key) for key in ("method", *EXTRAS) if getattr(self, key)}


def exporter_for(name: str, options: ExportOptions) -> Exporter:
    """Returns the exporter of a format, and refuses the options that it does not take."""
    if name not in FORMATS:
        raise UserError(f"There is no export format '{name}'. {suggest(str(name), FORMATS)}")
    for option in _OF_SOME_FORMATS:
        is_given = getattr(options, option) not in (None, False, "none")
        if is_given and option not in FORMATS[name].options:
            takers = [other for other, entry in FORMATS.items() if option in entry.options]
            raise UserError(f"{_flag(option)} goes with --format {' or '.join(takers)}.")
    if options.adapter:
        return _load(_ADAPTER, name, f"--format {name} --adapter")
    return _load(FORMATS[name].exporter, name, f"--format {name}")


class _Obstacle(NamedTuple):
    cause: str
    remedy: str | None = None  # the flags with which the export is made all the same


def require_possible(exporter: Exporter, model: Recogniser, config: DecodingConfig) -> None:
    """Refuses an export that would not be the model, and names the flags and the formats that remain."""
    obstacle = _obstacle(exporter, model, config)
    if not obstacle:
        return
    message = f"{exporter.flags} cannot export this model: {obstacle.cause}."
    if obstacle.remedy:
        message += f" To export it with other decoding, and so with other transcripts, add {obstacle.remedy}."
        entry = _entry_for(exporter, model)
        if "--hotwords none" in obstacle.remedy and _carries(entry, "hotwords", model, "greedy", config):
            message += " With --method greedy in the place of --hotwords none, the hotwords stay and the beam goes."
    possible = [flags for flags, other in _obstacles(model, config).items() if not other]
    if possible:
        message += f" Use {' or '.join(possible)} for the model as it is."
    raise UserError(message)


def describe_exports(model: Recogniser, config: DecodingConfig) -> str:
    """Says which formats will take this model, and why the others will not. Training says so before its first step."""
    possible = []
    by_cause = defaultdict(list)
    for flags, obstacle in _obstacles(model, config).items():
        if not obstacle:
            possible.append(flags)
        elif obstacle.remedy:
            possible.append(f"{flags} {obstacle.remedy}")
        else:
            by_cause[obstacle.cause].append(flags)
    sentences = [f"Export: {' or '.join(possible) or 'none is possible'}."]
    sentences += [f"Not {' or '.join(flags)}: {cause}." for cause, flags in by_cause.items()]
    return " ".join(sentences)


def searching_head(model: Recogniser, method: str) -> str:
    """The name of the head that proposes the hypotheses. Empty for a model without heads."""
    return next(iter(heads_used(method, model.named_heads())), "")


def _obstacles(model: Recogniser, config: DecodingConfig) -> dict[str, _Obstacle | None]:
    """Maps the flags of each export that is worth a mention for this model to why it would refuse, or to None."""
    exporters = [exporter_for(name, ExportOptions()) for name in FORMATS]
    exporters.append(exporter_for("hf", ExportOptions(adapter=True)))
    return {each.flags: _obstacle(each, model, config) for each in exporters if each.concerns(model)}


def _obstacle(exporter: Exporter, model: Recogniser, config: DecodingConfig) -> _Obstacle | None:
    """Why a format cannot write this model, or what it would lose of its decoding."""
    entry = _entry_for(exporter, model)
    method = _nearest_method(entry, model, config.method)
    head = searching_head(model, method)
    cause = exporter.obstacle(model, head)
    if cause:
        return _Obstacle(cause)
    lost = {}
    if method != config.method:
        lost[f"--method {method}"] = config.method
    for key, name in EXTRAS.items():
        if getattr(config, key) and not _carries(entry, key, model, method, config):
            lost[f"{_flag(key)} none"] = name
    if not lost:
        return None
    return _Obstacle(f"it decodes with {' and '.join(lost.values())}, which the export would lack", " ".join(lost))


def _entry_for(exporter: Exporter, model: Recogniser) -> Format:
    entry = FORMATS[exporter.name]
    if exporter.is_greedy_only(model):
        return entry._replace(methods=_GREEDY, carries={**entry.carries, "hotwords": ()})
    return entry


def _carries(entry: Format, key: str, model: Recogniser, method: str, config: DecodingConfig) -> bool:
    head = searching_head(model, method)
    if head not in entry.carries.get(key, ()):
        return False
    if key == "hotwords" and head == "decoder":  # other runtimes have them only as a prompt
        return method == "greedy" and model.named_heads()[head].has_room_for(config.hotwords, model.tokenizer)
    return key != "lm" or not config.has_lexicon


def _nearest_method(entry: Format, model: Recogniser, method: str) -> str:
    """The method itself if the format has it. Else the last of its methods with the same head, or greedy search."""
    if method in entry.methods:
        return method
    head = METHODS[method].heads[:1]
    with_that_head = [other for other in entry.methods if heads_used(other, model.named_heads()) == head]
    if with_that_head:
        return with_that_head[-1]
    return "greedy"


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _load(path: str, name: str, flags: str) -> Exporter:
    module, exporter_class = path.split(":")
    exporter: Exporter = getattr(import_module(f"asr_train.export.{module}"), exporter_class)(name, flags)
    return exporter
