"""The model folder: all that is needed to transcribe."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_train.core.errors import UserError, some
from asr_train.core.files import read_json, write_json
from asr_train.core.schema import build
from asr_train.models.contract import Recogniser
from asr_train.models.families import BUILT_IN, model_class, model_config
from asr_train.models.weights import TensorFiles, tensor_hash
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import load_tokenizer

FORMAT_VERSION = 1
CARD = "model.json"


@dataclass(frozen=True)
class Excluded:
    """Weights that are left out of the folder, with the place to get them and the SHA-256 of each."""

    source: str
    hashes: dict[str, str]


@dataclass(frozen=True)
class ModelCard:
    model: dict[str, Any]
    text: Normaliser = field(default_factory=Normaliser)
    excluded: Excluded | None = None
    averaged_steps: list[int] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


def require_known_version(values: Any, path: Path) -> None:
    version = values.get("format_version") if isinstance(values, dict) else None
    if version != FORMAT_VERSION:
        raise UnknownVersion(
            f"{path} has format version {version}, but this release reads version {FORMAT_VERSION}. Upgrade asr_train."
        )


class UnknownVersion(UserError):
    """Not damage: a newer release can read it, so it must be left as it is."""


def read_card(folder: Path) -> ModelCard:
    values = read_json(folder / CARD)
    require_known_version(values, folder / CARD)
    try:
        return build(ModelCard, values)
    except UserError as error:
        raise UserError(f"{folder / CARD}: {error}") from error


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / CARD, asdict(card))


def read_weights(path: Path, moved_source: Path | None = None) -> Mapping[str, Tensor]:
    """Of a model folder or a safetensors file."""
    excluded = read_card(path).excluded if (path / CARD).is_file() else None
    if excluded is None:
        return TensorFiles(path)
    source = moved_source or Path(excluded.source)
    if not source.exists() or source.resolve() == path.resolve():
        raise UserError(
            f"{path} leaves out {some(list(excluded.hashes), 3)}, which came from {source}, and that is gone. "
            f"Put it back, or name its new place: init_from.path to resume, or excluded.source in {path / CARD}."
        )
    return ChainMap(TensorFiles(path), _Checked(read_weights(source), excluded.hashes, source))  # type: ignore[arg-type]


class _Checked(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor], hashes: dict[str, str], source: Path) -> None:
        self.tensors, self.hashes, self.source = tensors, hashes, source

    def __getitem__(self, name: str) -> Tensor:
        expected, tensor = self.hashes[name], self.tensors.get(name)
        if tensor is None or tensor_hash(tensor) != expected:
            raise UserError(
                f"The excluded weight {name} in {self.source} is not the one that was trained with. "
                "Restore the original source."
            )
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.hashes)

    def __len__(self) -> int:
        return len(self.hashes)


@torch.no_grad()
def load_weights(model: Recogniser, stored: Mapping[str, Tensor], where: Path) -> None:
    """Every weight, or an error."""
    weights = model.weights()
    if unmatched := sorted(set(weights).symmetric_difference(stored)):
        raise UserError(f"The weights in {where} are not those of its model: {some(unmatched)} are on one side only.")
    for name, weight in weights.items():
        value = stored[name]
        if value.shape != weight.shape:
            raise UserError(f"{name} in {where} has the shape {list(value.shape)}, not {list(weight.shape)}.")
        weight.copy_(value)


def load_model(folder: Path, trust_code: bool = False) -> tuple[Recogniser, ModelCard]:
    card = read_card(folder)
    family = str(card.model.get("family"))
    if family not in BUILT_IN and not trust_code:
        raise UserError(f"Loading {folder} would import and run '{family}'. If you trust it, pass --trust-code.")
    model = model_class(family)(model_config(card.model), load_tokenizer(folder))
    load_weights(model, read_weights(folder), folder)
    return model.eval(), card
