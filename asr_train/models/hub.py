"""Loads parts of models from Hugging Face or from a folder. No code that comes with a model is ever run."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from asr_train.core import private_apis
from asr_train.core.errors import UserError, import_extra, some
from asr_train.core.prefixes import has_prefix, plain_name
from asr_train.models.contract import Origin

logger = logging.getLogger(__name__)


def transformers() -> Any:
    return import_extra("transformers", "pretrained")


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' notes and progress bars for a while. We say ourselves what matters of them."""
    settings = transformers().logging
    verbosity, hook = settings.get_verbosity(), settings.set_tqdm_hook(_without_bar)
    settings.set_verbosity_error()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        settings.set_tqdm_hook(hook)


def _without_bar(new_bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return new_bar(*arguments, **options | {"disable": True})


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if Path(name).exists():
            raise UserError(f"Cannot load the model in {name}: {cause}") from error
        raise UserError(
            f"Cannot download '{name}' from Hugging Face, and it is not a folder. Check the name, the network and, "
            "for a gated model, `hf auth login`; or download it elsewhere and give its folder."
        ) from error


def read_config(name: str) -> Any:
    library = transformers()
    with loading(name):
        stored, _ = library.PreTrainedConfig.get_config_dict(name)
        if not stored:
            raise FileNotFoundError("there is no config.json")
        if stored.get("model_type") not in library.CONFIG_MAPPING:
            raise UserError(f"{name} has an architecture that transformers does not ship. Choose another.")
        return library.AutoConfig.from_pretrained(name, trust_remote_code=False)


def as_source(name: str) -> str:
    """A name that means the same from any working directory."""
    return str(Path(name).absolute()) if Path(name).exists() else name


class Part:
    """One pretrained network in a model."""

    def __init__(self, part: str, name: str, origin: Origin) -> None:
        self.source = origin.sources.get(part) or as_source(name)
        self.has_weights = origin.settings is None
        self.place = self.source if origin.settings is None else str(origin.settings / part)
        self.config = read_config(self.place)
        self.loaded: set[str] = set()

    def require_type(self, supported: Collection[str], key: str) -> None:
        if self.config.model_type not in supported:
            raise UserError(
                f"{key}: {self.source} is a {self.config.model_type} model, but this family takes "
                f"{', '.join(supported)}. Choose one of those, or another model=."
            )

    def set_dropout(self, dropout: float | None) -> None:
        """Also turns off LayerDrop, with which ranks would call different blocks."""
        for key, value in self.config.to_dict().items():
            if key.endswith("layerdrop"):
                setattr(self.config, key, 0.0)
            elif dropout is not None and key.endswith(("dropout", "pdrop")) and isinstance(value, int | float):
                setattr(self.config, key, dropout)

    def read(self, reader: str) -> Any:
        """Settings beside the weights, such as AutoFeatureExtractor or GenerationConfig."""
        with loading(self.place):
            return getattr(transformers(), reader).from_pretrained(self.place, trust_remote_code=False)

    def network(self, auto_class: str, new: Collection[str] = ()) -> Any:
        """In fp32. Only the weights under the prefixes `new` may be missing from the source."""
        auto = getattr(transformers(), auto_class)
        if not private_apis.auto_class_accepts(auto, self.config):
            raise UserError(
                f"{self.source} is a {self.config.model_type} model, not one for {auto_class}. Choose another."
            )
        if not self.has_weights:
            with quietly():
                return auto.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        with loading(self.source):
            network, found = auto.from_pretrained(
                self.source,
                config=self.config,
                dtype=torch.float32,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        absent = [*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])]
        if random := sorted(name for name in absent if not has_prefix(name, new)):
            raise UserError(f"{self.source} lacks weights that its architecture needs: {some(random)}. Choose another.")
        if unused := sorted(found["unexpected_keys"]):
            logger.info("%s has %d weights that are not needed here: %s", self.source, len(unused), some(unused, 3))
        self.loaded = {plain_name(name) for name in network.state_dict() if not has_prefix(name, new)}
        return network
