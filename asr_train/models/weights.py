"""Files of weights. None of them can run code."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save
from torch import Tensor

from asr_train.core.errors import UserError
from asr_train.core.prefixes import matching, plain_name, renamed
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import Fetch, fetcher


class LazyTensors(Mapping[str, Tensor]):
    """Each is fetched when it is asked for, so that only one need be in memory."""

    def __init__(self, fetchers: dict[str, Callable[[], Tensor]]) -> None:
        self.fetchers = fetchers

    def __getitem__(self, name: str) -> Tensor:
        return self.fetchers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.fetchers

    def __iter__(self) -> Iterator[str]:
        return iter(self.fetchers)

    def __len__(self) -> int:
        return len(self.fetchers)


def weight_values(model: Recogniser) -> LazyTensors:
    """Those that the model has now, deferred or not."""

    def in_dtype(fetch: Fetch, dtype: torch.dtype) -> Tensor:
        return fetch().to(dtype)

    return LazyTensors({name: partial(in_dtype, fetcher(each), each.dtype) for name, each in model.weights().items()})


def read_safetensors(path: Path) -> LazyTensors:
    """Of a file, or of all those in a folder."""
    fetchers: dict[str, Callable[[], Tensor]] = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with _open(file) as opened:
            fetchers |= {plain_name(key): partial(_read_one, file, key) for key in opened.keys()}  # noqa: SIM118
    return LazyTensors(fetchers)


def _read_one(file: Path, key: str) -> Tensor:
    """Mapped from the file, so that only the part that is used is read. Its pages are given up with the tensor."""
    with _open(file) as opened:
        return opened.get_tensor(key)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {file} as safetensors: {error}") from error


def stream_safetensors(path: Path, like: Mapping[str, Tensor], compute: Callable[[str], Tensor]) -> None:
    """Writes `compute(name)` for each name, in the shape and dtype of `like[name]`, holding one tensor at a time.

    The library writes only what is all in memory. The format is a JSON header after its length, then the bytes.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names, end = sorted(like, key=lambda name: (-like[name].itemsize, name)), 0  # so that every tensor is aligned
    for name in names:
        tensor = like[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _dtype_code(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes_of(compute(name)))


@cache
def _dtype_code(dtype: torch.dtype) -> str:
    ((_, entry),) = deserialize(save({"example": torch.zeros(1, dtype=dtype)}))
    return str(entry["dtype"])


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """A state dict saved by torch, bare or inside a checkpoint such as FunASR's model.pt."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"Cannot load {path} as weights only: it is damaged, or holds objects whose loading could run code. "
            "Where you trust it, save its state dict alone with torch.save or safetensors."
        ) from error
    for key in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
        raise UserError(f"{path} is not a state dict, and has none under 'state_dict' or 'model'.")
    return {plain_name(str(name)): tensor for name, tensor in content.items()}


def rename_weights(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> LazyTensors:
    matching(tensors, [old for old in prefixes if old], "init_from.rename")
    result = LazyTensors({renamed(name, prefixes): partial(tensors.__getitem__, name) for name in tensors})
    if len(result) < len(tensors):
        raise UserError("init_from.rename gives two weights the same name. Rename the other one too.")
    return result


def checked_by_hash(tensors: Mapping[str, Tensor], hashes: Mapping[str, str], source: str) -> LazyTensors:
    """The tensors that `hashes` names. Each is checked when it is first fetched."""
    checked: set[str] = set()

    def fetch(name: str) -> Tensor:
        tensor = tensors.get(name)
        if tensor is None or (name not in checked and tensor_hash(tensor) != hashes[name]):
            raise UserError(
                f"The excluded weight {name} in {source} is not the one that was trained with. "
                "Restore the original source."
            )
        checked.add(name)
        return tensor

    return LazyTensors({name: partial(fetch, name) for name in hashes})


def weights_hash(tensors: Mapping[str, Tensor]) -> str:
    return hashlib.sha256("".join(name + tensor_hash(tensors[name]) for name in sorted(tensors)).encode()).hexdigest()


def tensor_hash(tensor: Tensor) -> str:
    return hashlib.sha256(_bytes_of(tensor)).hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
