"""Choosing weights by the start of their names."""

from collections.abc import Collection, Iterable, Mapping

from asr_train.core.errors import UserError, suggest

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"}


def plain_name(name: str) -> str:
    """A weight's name without what DDP, DeepSpeed, FSDP, recomputation, torch.compile and LoRA put into it."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    while len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return ".".join(parts)


def has_prefix(name: str, prefixes: Iterable[str]) -> bool:
    """Matches whole dotted components: `llm` is not a prefix of `llm_proj.weight`."""
    return any(f"{name}.".startswith(f"{plain_name(prefix.rstrip('.'))}.") for prefix in prefixes)


def matching(names: Collection[str], prefixes: Collection[str], key: str) -> list[str]:
    """The names under any of the prefixes. A prefix that matches nothing is a mistake in the setting `key`."""
    for prefix in prefixes:
        if not any(has_prefix(name, [prefix]) for name in names):
            known = {".".join(name.split(".")[: prefix.count(".") + 1]) for name in names}
            raise UserError(f"{key}: no weight's name starts with '{prefix}'. {suggest(prefix, known)}")
    return [name for name in names if has_prefix(name, prefixes)]


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    """The name with its longest matching prefix replaced. An empty prefix matches every name."""
    old = max((each for each in prefixes if not each or has_prefix(name, [each])), key=len, default=None)
    if old is None:
        return name
    return f"{prefixes[old].strip('.')}.{name.removeprefix(plain_name(old)).lstrip('.')}".strip(".")


def most_specific(name: str, values: Mapping[str, float], default: float) -> float:
    """The value of the longest prefix that matches."""
    prefix = max((each for each in values if has_prefix(name, [each])), key=len, default=None)
    if prefix is None:
        return default
    return values[prefix]
