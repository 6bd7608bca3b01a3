"""Writes the files beside the weights that transformers opens a model by."""

from pathlib import Path
from typing import Any

from asr_train.models import hub
from asr_train.models.contract import StockExport
from asr_train.models.families.whisper.cross_attention import alignment_heads

_LISTS_OF_TOKENS = ("suppress_tokens", "begin_suppress_tokens")
_MAPS_TO_TOKENS = ("lang_to_id", "task_to_id")


def save_configs(stock: StockExport, folder: Path, detects_speech: bool) -> None:
    """Writes the processor and the configs, which it changes in the network too."""
    network = stock.network
    stock.save_processor(folder)
    _fit_configs(network)
    vars(network.config).pop("speech_detector", None)
    if not detects_speech:  # for when the folder is opened here again
        network.config.speech_detector = False
    network.config.architectures = [type(network).__name__]
    network.config.dtype = "float32"
    network.config.save_pretrained(folder)
    if network.can_generate():
        network.generation_config.save_pretrained(folder)


def _fit_configs(network: Any) -> None:
    """Makes the configs fit the weights. A distilled or trimmed model often keeps those of a larger one."""
    config = network.config
    for each in hub.with_sub_configs(config):
        vars(each).pop("auto_map", None)  # the code that it names is not exported
    if config.model_type == "whisper":
        _fit_whisper(config, network.generation_config)


def _fit_whisper(config: Any, generation: Any) -> None:
    by_layer = alignment_heads(config, getattr(generation, "alignment_heads", None))
    generation.alignment_heads = [[layer, head] for layer, heads in by_layer.items() for head in heads]
    generation.max_length = min(generation.max_length or config.max_target_positions, config.max_target_positions)
    config.num_hidden_layers = config.encoder_layers
    vars(config).pop("alignment_heads", None)
    for settings in (config, generation):
        for key in _LISTS_OF_TOKENS:
            tokens = vars(settings).get(key)
            if tokens:
                setattr(settings, key, [token for token in tokens if token < config.vocab_size])
    for key in _MAPS_TO_TOKENS:
        tokens = getattr(generation, key, None)
        if tokens:
            setattr(generation, key, {name: token for name, token in tokens.items() if token < config.vocab_size})
