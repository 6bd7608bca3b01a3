"""Files of weights. None of them can run code."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save
from torch import Tensor

from asr_train.core.errors import UserError
from asr_train.core.prefixes import matching, plain_name, renamed
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import Fetch, fetcher
from asr_train.storage.files import checksum

_CHECKSUM = "asr_train_crc32"
_STOCK_NAMES = "asr_train_names"


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that are fetched when they are asked for, so that only one need be in memory."""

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
    """The values that the model's weights have now, deferred or not."""

    def in_dtype(fetch: Fetch, dtype: torch.dtype) -> Tensor:
        return fetch().to(dtype)

    return LazyTensors({name: partial(in_dtype, fetcher(each), each.dtype) for name, each in model.weights().items()})


class StockNames(NamedTuple):
    """How the file that transformers reads holds weights of ours. It is stored in that file's header."""

    prefix: str  # which our names have
    hidden: list[str]  # those that are not ours, since they have adapters merged into them or are left in a source


def read_safetensors(path: Path, as_stored: bool = False) -> LazyTensors:
    """The tensors of a file, or of all those in a folder. They have our names, unless they are wanted `as_stored`."""
    fetchers: dict[str, Callable[[], Tensor]] = {}
    for file in safetensors_files(path):
        with _open(file) as opened:
            keys = opened.keys()
            stock = (opened.metadata() or {}).get(_STOCK_NAMES)
        prefix, hidden = json.loads(stock) if stock and not as_stored else ("", ())
        shown = [key for key in keys if key not in hidden]
        fetchers |= {prefix + plain_name(key): partial(_read_one, file, key) for key in shown}
    return LazyTensors(fetchers)


def safetensors_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder. Hidden ones are an operating system's notes on the others."""
    if path.is_dir():
        return sorted(path.glob("[!.]*.safetensors"))
    return [path]


def _read_one(file: Path, key: str) -> Tensor:
    """One tensor, mapped from the file so that only what is used is read. Its pages are given up with it."""
    with _open(file) as opened:
        return opened.get_tensor(key)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {file} as safetensors: {error}") from error


def stream_safetensors(
    path: Path, like: Mapping[str, Tensor], compute: Callable[[str], Tensor], stock: StockNames | None = None
) -> None:
    """Writes `compute(name)` for each name, in the shape and dtype of `like[name]`, holding one tensor at a time.

    The library writes only what is all in memory. The format is a JSON header after its length, then the bytes.
    Their checksum goes into the header, so that it stays with the file wherever that is copied.
    """
    layouts = {name: (tensor.dtype, tensor.shape) for name, tensor in like.items()}
    names = sorted(layouts, key=lambda name: (-layouts[name][0].itemsize, name))  # so that every tensor is aligned
    entries = {}
    end = 0
    crc = 0
    for name in names:
        dtype, shape = layouts[name]
        start = end
        end += shape.numel() * dtype.itemsize
        entries[name] = {"dtype": _dtype_code(dtype), "shape": list(shape), "data_offsets": [start, end]}

    def header() -> bytes:
        metadata = {"format": "pt", _CHECKSUM: f"{crc:08x}"}
        if stock:
            metadata[_STOCK_NAMES] = json.dumps(stock)
        text = json.dumps({"__metadata__": metadata, **entries}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with path.open("wb") as file:
        file.seek(len(header()))
        for name in names:
            data = _bytes_of(compute(name).to(layouts[name][0]))
            file.write(data)
            crc = zlib.crc32(data, crc)
        file.seek(0)
        file.write(header())


def is_intact(file: Path) -> bool | None:
    """Whether a file of weights is as we wrote it. None for one without our checksum."""
    with _open(file) as opened:
        recorded = (opened.metadata() or {}).get(_CHECKSUM)
    if recorded is None:
        return None
    with file.open("rb") as stream:
        header_bytes = 8 + int.from_bytes(stream.read(8), "little")
    return f"{checksum(file, header_bytes):08x}" == recorded


@cache
def _dtype_code(dtype: torch.dtype) -> str:
    ((_, entry),) = deserialize(save({"example": torch.zeros(1, dtype=dtype)}))
    return str(entry["dtype"])


def read_torch_file(path: Path, mapped: bool = False) -> dict[str, Tensor]:
    """A state dict saved by torch, bare or inside a checkpoint such as FunASR's model.pt."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and zipfile.is_zipfile(path))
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
    """The tensors that `hashes` names, each of which must have its hash."""
    for name, expected in hashes.items():
        if name not in tensors or tensor_hash(tensors[name]) != expected:
            raise UserError(f"The excluded weight {name} in {source} is not the one that was trained with.")
    return LazyTensors({name: partial(tensors.__getitem__, name) for name in hashes})


def weights_hash(tensors: Mapping[str, Tensor]) -> str:
    return hashlib.sha256("".join(name + tensor_hash(tensors[name]) for name in sorted(tensors)).encode()).hexdigest()


def tensor_hash(tensor: Tensor) -> str:
    return hashlib.sha256(_bytes_of(tensor)).hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
