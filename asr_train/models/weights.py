"""The weights of a model folder, read one at a time. Those that were excluded come from their recorded source."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asr_train.core.errors import UserError
from asr_train.core.prefixes import plain_name


class TensorFiles(Mapping[str, Tensor]):
    """The tensors in a safetensors file, or in all those of a folder."""

    def __init__(self, path: Path) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
            with _open(file) as opened:
                self._places |= {plain_name(key): (file, key) for key in opened.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        file, key = self._places[name]
        with _open(file) as opened:  # a file kept open would keep every page that was read in memory
            return opened.get_tensor(key).clone()

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {file} as safetensors: {error}") from error


def tensor_hash(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data.data).hexdigest()
