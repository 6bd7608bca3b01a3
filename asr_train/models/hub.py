"""Loads pretrained models from the Hugging Face Hub or a folder. Their own code is never run."""

import inspect
import logging
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from asr_train.core import private_apis
from asr_train.core.errors import UserError, some
from asr_train.core.prefixes import has_prefix, plain_name
from asr_train.models.contract import EXPORT_RECIPE, Origin
from asr_train.models.deferred import absent_weights, deferred_network, is_deferring
from asr_train.models.hf import quietly, transformers
from asr_train.models.locating import ADAPTER_CONFIG, Source, locate, unavailable
from asr_train.models.peft_adapters import with_adapter_merged
from asr_train.models.store.metadata import METADATA
from asr_train.models.store.weights import read_safetensors
from asr_train.storage.files import read_json
from asr_train.storage.local_paths import is_label, recall
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

logger = logging.getLogger(__name__)

_FOR_OWN_MASKS = "masked_spec_embed"  # the vector that fills them, which `turn_off_masks` leaves without a use
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json", "tokenizer_config.json")
_FEATURE_FILES = ("preprocessor_config.json", "processor_config.json")
_OF_THE_TRAINER = ("trainer_state.json", "training_args.bin")
# Whisper's sizes share these three tokenizers, each with its features.
_WHISPER_BY_VOCABULARY = {
    51864: "openai/whisper-tiny.en",
    51865: "openai/whisper-tiny",
    51866: "openai/whisper-large-v3",
}
_LOADING = {
    "dtype": torch.float32,
    "trust_remote_code": False,
    "use_kernels": False,  # on a GPU, transformers would otherwise download kernels and run them
    "ignore_mismatched_sizes": True,
    "output_loading_info": True,
}


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Turns what transformers raises while it reads the source into a message."""
    try:
        with quietly():
            yield
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if source.commit and isinstance(error, OSError):
            raise unavailable(source.name, source.commit) from error
        raise UserError(f"Cannot load the model in {source.name}: {cause}") from error


def read_config(source: Source) -> Any:
    """The config of a model that transformers can run with its own code alone."""
    library = transformers()
    source = base_of(source) or source
    with loading(source):
        stored, _ = library.PreTrainedConfig.get_config_dict(source.name, **source.options)
        if not stored and Path(source.name, METADATA).is_file():
            raise UserError(f"{source.name} is a model of ours. Name it with init_from.path, or export it first.")
        if not stored:
            raise FileNotFoundError("there is no config.json")
        if stored.get("model_type") not in library.CONFIG_MAPPING:
            raise UserError(f"{source.name} has an architecture that transformers does not ship. Choose another.")
        config = library.AutoConfig.from_pretrained(source.name, trust_remote_code=False, **source.options)
    # These settings can have transformers download kernels, which are code.
    for each in with_sub_configs(config):
        if getattr(each, "quantization_config", None) or getattr(each, "fusion_config", None):
            raise UserError(f"{source.name} is quantised or needs fused kernels. Choose the plain form of the model.")
        private_apis.use_default_implementations(each)
    return config


def base_of(source: Source) -> Source | None:
    """The model that a peft adapter is for, or None if the source is no adapter."""
    file = source.file(ADAPTER_CONFIG)
    if file is None:
        return None
    adapter = read_json(file)
    recipe = source.file(EXPORT_RECIPE)  # our own export names a local folder only by a label
    name = adapter.get("base_model_name_or_path") or (recipe and recall(read_json(recipe).get("base") or ""))
    if not isinstance(name, str) or not name or is_label(name):
        raise UserError(f"{file} does not say which model it adapts. Write that as its base_model_name_or_path.")
    try:
        base = locate(name, None if Path(name).exists() else adapter.get("revision"), quietly=True)
    except UserError as error:
        raise UserError(f"The base_model_name_or_path in {file} cannot be opened. {error}") from error
    if base.file(ADAPTER_CONFIG):
        raise UserError(f"{source.name} adapts {name}, which is an adapter too. Merge that into its own base first.")
    return base


def with_sub_configs(config: Any) -> list[Any]:
    """The config, and all those within it."""
    found = [config]
    for key in config.sub_configs:
        sub_config = getattr(config, key, None)
        if sub_config:
            found += with_sub_configs(sub_config)
    return found


def cache_argument(network: Any, cache: Any) -> dict[str, Any]:
    """The arguments that give a network its cache. transformers renamed one within version 5."""
    if "cache" in inspect.signature(network.forward).parameters:
        return {"cache": cache, "use_cache": True}
    return {"past_key_values": cache, "use_cache": True}


def fixed_cache(config: Any, positions: int) -> Any:
    """A decoder's cache, with room for so many positions."""
    from asr_train.models.heads import fixed_cache  # which imports transformers

    return fixed_cache.fixed_cache(config, positions)


class Part:
    """One pretrained network in a model."""

    def __init__(self, part: str, name: str, origin: Origin, revision: str | None = None) -> None:
        self.source = origin.sources.get(part, name)
        self.commit = origin.revisions.get(part)
        self.has_weights = origin.settings is None
        if origin.settings:
            self.place = Source(str(origin.settings / part))
        else:
            self.place = locate(self.source, revision, self.commit)
            self.source = self.place.given
            self.commit = self.place.commit
        self.config = read_config(self.place)
        self.base = base_of(self.place)  # if it is an adapter
        self.loaded: set[str] = set()  # the names of the weights that came from the source

    def require_type(self, supported: Collection[str], key: str) -> None:
        if self.config.model_type not in supported:
            raise UserError(
                f"{key}: {self.source} is a {self.config.model_type} model, but this family takes "
                f"{', '.join(supported)}. Choose one of those, or use model=pretrained."
            )

    def set_dropout(self, dropout: float | None) -> None:
        """Sets every rate of dropout, and turns off LayerDrop, with which ranks would call different blocks."""
        for config in with_sub_configs(self.config):
            for key, value in config.to_dict().items():
                is_dropout = key.endswith(("dropout", "dropout_prob", "pdrop")) and isinstance(value, int | float)
                if key.endswith("layerdrop"):
                    setattr(config, key, 0.0)
                elif is_dropout and dropout is not None:
                    setattr(config, key, dropout)

    def turn_off_masks(self) -> None:
        """Turns off the model's own SpecAugment. That is not drawn from keys, so ours takes its place."""
        for config in with_sub_configs(self.config):
            for key in ("mask_time_prob", "mask_feature_prob"):
                if hasattr(config, key):
                    setattr(config, key, 0.0)

    def tokenizer(self, leading_space: bool) -> PretrainedTokenizer:
        place = self.place_of(TOKENIZER_FILES)
        with loading(place):
            return PretrainedTokenizer(place.name, leading_space, **place.options)

    def place_of(self, files: Collection[str]) -> Source:
        """The source that has one of these files. An adapter or a checkpoint of transformers' Trainer may lack all."""
        if not self.has_weights or any(map(self.place.file, files)):
            return self.place
        if self.base:
            return self.base
        is_a_checkpoint = not self.place.commit and any(map(self.place.file, _OF_THE_TRAINER))
        run = Source(str(Path(self.place.name).parent))
        if is_a_checkpoint and any(map(run.file, files)):
            return run
        is_whisper = self.config.model_type == "whisper"
        if is_whisper and self.config.vocab_size in _WHISPER_BY_VOCABULARY:
            return locate(_WHISPER_BY_VOCABULARY[self.config.vocab_size], quietly=True)
        if not (is_a_checkpoint or is_whisper):
            return self.place
        raise UserError(
            f"{self.source} is a checkpoint without {next(iter(files))} or its like. Add what the model was trained "
            f"with, by processor.save_pretrained({self.source!r})."
        )

    def read(self, reader: str, **options: Any) -> Any:
        """Reads settings beside the weights, such as AutoFeatureExtractor or GenerationConfig."""
        if reader == "GenerationConfig":  # which belongs to the weights, and differs between Whisper's sizes
            place = self.place if self.place.file("generation_config.json") else self.base or self.place
        elif reader == "AutoFeatureExtractor":
            place = self.place_of(_FEATURE_FILES)
        else:
            place = self.place_of(TOKENIZER_FILES)
        options |= place.options
        with loading(place):
            return getattr(transformers(), reader).from_pretrained(place.name, trust_remote_code=False, **options)

    def network(self, auto_class: str, new: Collection[str] = ()) -> Any:
        """Loads the network in fp32. Only the weights under the prefixes `new` may be missing from the source."""
        network = self._load_network(auto_class, new)
        private_apis.share_attention(network.config, with_sub_configs(network.config))
        return network

    def _load_network(self, auto_class: str, new: Collection[str]) -> Any:
        auto = getattr(transformers(), auto_class)
        if not private_apis.auto_class_accepts(auto, self.config):
            raise UserError(
                f"{self.source} is a {self.config.model_type} model, not one for {auto_class}. Choose another."
            )
        whole = self.base or self.place
        with loading(whole):
            built = None
            if is_deferring():
                built = self._deferred(auto)
            if not self.has_weights:
                if built:
                    return built[0]
                return auto.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
            if not built:
                built = auto.from_pretrained(whole.name, config=self.config, **whole.options, **_LOADING)
        network, info = built
        random = sorted(name for name in absent_weights(info) if not has_prefix(name, new))
        if random:
            raise UserError(f"{self.source} lacks weights that its architecture needs: {some(random)}. Choose another.")
        unused = sorted(name for name in info["unexpected_keys"] if not name.endswith(_FOR_OWN_MASKS))
        if unused:
            logger.info("%s has %d weights that are not needed here: %s", self.source, len(unused), some(unused, 3))
        if self.base:
            with loading(self.place):
                weights = self.place.file("adapter_model.safetensors") or self.place.file("adapter_model.bin")
                network = with_adapter_merged(network, weights, self.source)
        self.loaded = {plain_name(name) for name in network.state_dict() if not has_prefix(name, new)}
        return network

    def _deferred(self, auto: Any) -> Any:
        """The deferred network and its loading info. None for the rarer ways to store weights."""
        if not self.has_weights:
            return deferred_network(auto, self.config, None, **_LOADING)
        if getattr(self.config, "transformers_weights", None) or self.base:
            return None
        files = self._safetensors_files()
        if not files:
            return None
        stored: list[Any] = [read_safetensors(file, as_stored=True) for file in files]
        return deferred_network(auto, self.config, ChainMap(*stored), **_LOADING)

    def _safetensors_files(self) -> list[Path]:
        """The files of the weights. Empty if any is missing, or is in another format."""
        single = self.place.file("model.safetensors")
        if single:
            return [single]
        index = self.place.file("model.safetensors.index.json")
        if not index:
            return []
        files = []
        for name in sorted(set(read_json(index)["weight_map"].values())):
            file = self.place.file(name)
            if not file:
                return []
            files.append(file)
        return files
