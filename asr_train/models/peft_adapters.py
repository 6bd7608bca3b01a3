"""Merges an adapter that peft has saved into its base model, which is then a model like any other."""

from pathlib import Path
from typing import Any

import torch

from asr_train.core.errors import UserError, import_extra, some

_KINDS = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT")  # others cannot be merged, or load further models


def with_adapter_merged(network: Any, weights: Path | None, name: str) -> Any:
    """`weights` is the adapter's file, beside its config. peft itself only warns of weights that do not fit."""
    peft = import_extra("peft", "pretrained")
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
