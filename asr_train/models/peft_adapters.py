"""Merges adapters into their base model, which is then a model like any other."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.bitsandbytes import import_peft
from asr_train.core.errors import UserError, some
from asr_train.models.deferred import Fetch, assign, fetcher, place

_KINDS = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT")  # others cannot be merged, or load further models


def with_adapter_merged(network: Any, weights: Path | None, name: str) -> Any:
    """`weights` is the adapter's file, beside its config. peft itself only warns of weights that do not fit."""
    peft = import_peft()
    if weights is None:
        raise UserError(f"{name} has no adapter_model.safetensors. Fetch or save the adapter again.")
    config = peft.PeftConfig.from_pretrained(str(weights.parent))
    if config.peft_type not in _KINDS:
        raise UserError(f"{name} is none of {', '.join(_KINDS)}. Merge it with peft, and save the whole model.")
    if getattr(config, "megatron_config", None):
        raise UserError(f"{name} names a module to import, in megatron_config. Remove that, or merge it with peft.")
    trainable = {key for key, weight in network.named_parameters() if weight.requires_grad}
    with torch.random.fork_rng(devices=[]):  # the adapter's first values are replaced
        adapted = peft.PeftModel(network, config)
    stored = peft.load_peft_weights(str(weights.parent), device="cpu")
    wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    misfits = sorted(wanted.keys() - stored.keys())
    misfits = misfits or peft.set_peft_model_state_dict(adapted, stored).unexpected_keys
    if misfits:
        raise UserError(f"{name} does not fit its base model, in these weights: {some(misfits, 3)}. Check its base.")
    merged = adapted.merge_and_unload()
    vars(merged).pop("peft_config", None)
    for key, weight in merged.named_parameters():
        weight.requires_grad_(key in trainable)
    return merged


def merge_lora(model: nn.Module) -> None:
    """Replaces each layer that a run has given LoRA by a plain one. Deferred weights stay deferred."""
    modules: dict[str, Any] = dict(model.named_modules())
    for name, layer in modules.items():
        vars(layer).pop("peft_config", None)
        if hasattr(layer, "lora_A"):
            weight = layer.base_layer.weight
            assign(weight, partial(_adapted_weight, fetcher(weight), layer))
            model.set_submodule(name, layer.base_layer)


@torch.no_grad()
def _adapted_weight(base: Fetch, layer: Any) -> Tensor:
    for factor in (layer.lora_A.default, layer.lora_B.default):
        place(factor.weight, torch.device("cpu"), torch.float32)
    return base().float() + layer.get_delta_weight("default")
