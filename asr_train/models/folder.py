"""The model folder: all that is needed to transcribe."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from asr_train.core.errors import UntrustedCode, UserError, some
from asr_train.core.files import checksum, read_json
from asr_train.core.schema import build, with_earlier_values
from asr_train.core.writing import write_json
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.deferred import assign
from asr_train.models.families import BUILT_IN, create_model, model_config, stored_model_settings
from asr_train.models.weights import is_intact, read_safetensors, read_torch_file, safetensors_files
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
        return build(ModelMetadata, with_earlier_values(ModelMetadata, values))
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


def read_verified(path: Path) -> Mapping[str, Tensor]:
    """The weights that a folder or a file itself holds."""
    if not (path.is_dir() or path.suffix == ".safetensors"):
        return read_torch_file(path)
    for file in safetensors_files(path):
        intact = is_intact(file)
        if not (_is_as_its_checkpoint_says(file) if intact is None else intact):
            raise UserError(
                f"{file} is damaged: its bytes are not those that were written. Restore it, or use another checkpoint. "
                "A run's command makes its final/ again."
            )
    return read_safetensors(path)


def _is_as_its_checkpoint_says(file: Path) -> bool:
    """In checkpoints of format 1, the checksums are in meta.json alone."""
    try:
        recorded = read_json(file.parent.parent / "meta.json")["files"][f"{file.parent.name}/{file.name}"]["crc32"]
    except (UserError, KeyError, TypeError):
        return True
    return checksum(file) == recorded


def load_weights(model: Recogniser, stored: Mapping[str, Tensor], where: Path) -> None:
    """Every weight, or an error."""
    weights = model.weights()
    if unmatched := sorted(set(weights).symmetric_difference(stored)):
        raise UserError(f"The weights in {where} are not those of its model: {some(unmatched)} are on one side only.")
    for name, weight in weights.items():
        if (shape := stored[name].shape) != weight.shape:
            raise UserError(f"{name} in {where} has the shape {list(shape)}, not {list(weight.shape)}.")
        assign(weight, partial(stored.__getitem__, name))
