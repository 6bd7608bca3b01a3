"""The model folder: all that is needed to transcribe."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from asr_train.core.errors import UntrustedCode, UserError, some
from asr_train.core.files import read_json, write_json
from asr_train.core.schema import build
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.deferred import assign
from asr_train.models.families import BUILT_IN, create_model, model_config, stored_model_settings
from asr_train.models.weights import checked_by_hash, read_safetensors, read_torch_file, rename_weights, weight_values
from asr_train.text.loading import load_tokenizer
from asr_train.text.normalise import Normaliser

FORMAT_VERSION = 1
METADATA = "model.json"


@dataclass(frozen=True)
class Excluded:
    """Weights that are left out of the folder, with the place to get them and the SHA-256 of each."""

    source: str
    hashes: dict[str, str]
    rename: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelMetadata:
    model: dict[str, Any]
    text: Normaliser = field(default_factory=Normaliser)
    excluded: Excluded | None = None
    sources: dict[str, str] = field(default_factory=dict)  # of the pretrained parts
    left_in_sources: dict[str, str] = field(default_factory=dict)  # pretrained weights left out, with their SHA-256
    decoding: dict[str, Any] = field(default_factory=dict)
    averaged_steps: list[int] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    revisions: dict[str, str] = field(default_factory=dict)  # the commits of the sources that are on the Hub

    @property
    def left_out(self) -> list[str]:
        return [*(self.excluded.hashes if self.excluded else ()), *self.left_in_sources]


def require_known_version(values: Any, path: Path, newest: int = FORMAT_VERSION) -> None:
    version = values.get("format_version") if isinstance(values, dict) else None
    if version not in range(1, newest + 1):
        raise UnknownVersion(
            f"{path} has format version {version}, but this release reads up to version {newest}. Upgrade asr_train."
        )


class UnknownVersion(UserError):
    """Not damage: a newer release can read it, so it must be left as it is."""


def read_metadata(folder: Path) -> ModelMetadata:
    values = read_json(folder / METADATA)
    require_known_version(values, folder / METADATA)
    try:
        return build(ModelMetadata, values)
    except UserError as error:
        raise UserError(f"{folder / METADATA}: {error}") from error


def write_metadata(folder: Path, metadata: ModelMetadata) -> None:
    write_json(folder / METADATA, asdict(metadata))


def write_description(folder: Path, model: Recogniser, metadata: ModelMetadata) -> None:
    """All of a model folder but the weights."""
    folder.mkdir(exist_ok=True)
    write_metadata(folder, metadata)
    model.tokenizer.save(folder)
    model.save_settings(folder)


def build_model(folder: Path, metadata: ModelMetadata, trust_code: bool = False) -> Recogniser:
    """Without the folder's weights. Pretrained sources are opened only if some weights were left in them."""
    if (family := metadata.model.get("family")) not in BUILT_IN and not trust_code:
        raise UntrustedCode(folder, f"'{family}'")
    config = model_config(stored_model_settings(metadata.model))
    origin = Origin(metadata.sources, None if metadata.left_in_sources else folder, folder, metadata.revisions)
    return create_model(config, load_tokenizer(folder), origin)


def read_weights(path: Path, moved_source: Path | None = None, model: Recogniser | None = None) -> Mapping[str, Tensor]:
    """Of a model folder or a file. Weights left in pretrained sources are taken from `model`, which has loaded them."""
    if not (path / METADATA).is_file():
        return read_safetensors(path) if path.is_dir() or path.suffix == ".safetensors" else read_torch_file(path)
    metadata = read_metadata(path)
    parts: list[Any] = [read_safetensors(path)]
    if metadata.left_in_sources:
        loaded = weight_values(model or build_model(path, metadata))
        parts.append(checked_by_hash(loaded, metadata.left_in_sources, " or ".join(metadata.sources.values())))
    if excluded := metadata.excluded:
        source = moved_source or Path(excluded.source)
        if not source.exists() or source.resolve() == path.resolve():
            raise UserError(
                f"{path} leaves out {some(list(excluded.hashes), 3)}, which came from {source}, and that is gone. "
                f"Put it back, or name its new place: init_from.path to resume, "
                f"or excluded.source in {path / METADATA}."
            )
        parts.append(
            checked_by_hash(rename_weights(read_weights(source), excluded.rename), excluded.hashes, str(source))
        )
    return ChainMap(*parts)


def load_weights(model: Recogniser, stored: Mapping[str, Tensor], where: Path) -> None:
    """Every weight, or an error."""
    weights = model.weights()
    if unmatched := sorted(set(weights).symmetric_difference(stored)):
        raise UserError(f"The weights in {where} are not those of its model: {some(unmatched)} are on one side only.")
    for name, weight in weights.items():
        if (shape := stored[name].shape) != weight.shape:
            raise UserError(f"{name} in {where} has the shape {list(shape)}, not {list(weight.shape)}.")
        assign(weight, partial(stored.__getitem__, name))
