"""Which stored settings a command takes over: all that it does not name, unless it names their replacement."""

from collections.abc import Collection

from asr_train.core.errors import UntrustedCode
from asr_train.core.schema import with_earlier_values
from asr_train.models.families import BUILT_IN, stored_model_settings
from asr_train.run.compose import Composed
from asr_train.run.config import RunConfig
from asr_train.run.settings import OPEN_SECTIONS, Settings, as_settings, is_under, nested

_PRECISION = ("use_fp16", "use_bf16", "auto_precision")
# When a command changes one of the keys on the left, the stored settings on the right belong to the old choice.
_DEPENDENTS = {
    ("deepspeed.stage", "deepspeed.config", "fsdp.enabled"): ("deepspeed", "fsdp"),
    _PRECISION: (*_PRECISION, "loss_scale"),
    ("compile",): ("compile_backend",),
    ("model.family",): ("model",),
    ("objective.name",): ("objective",),
    ("schedule.name",): ("schedule.final_share",),
    ("tokenizer.kind", "tokenizer.path"): ("tokenizer",),
    ("data.valid", "data.valid_share"): ("data.valid", "data.valid_share"),
}
_LIMITS = ("train.max_steps", "train.max_epoch")


def inherited(stored: Settings, named: Settings, dropped: Collection[str]) -> Settings:
    """`dropped` has further prefixes that are not taken over."""
    replaced = {*named, *dropped}
    for choices, dependents in _DEPENDENTS.items():
        if any(key in named and named[key] != stored.get(key) for key in choices):
            replaced.update(dependents)
    if any(named.get(key) and not stored.get(key) for key in _LIMITS):  # a limit of the other kind replaces the old one
        replaced.update(_LIMITS)
    return {key: value for key, value in stored.items() if not is_under(key, replaced)}


def require_trust(settings: Settings, source: object) -> None:
    """Refuses stored settings that would run code."""
    family, reward = str(settings.get("model.family", "conformer")), str(settings.get("objective.reward"))
    code = {
        f"'{family}'": family not in BUILT_IN,
        f"'{reward}'": ":" in reward,
        "the commands in its manifests (data.allow_commands)": settings.get("data.allow_commands"),
        "the code of its teacher or reference (objective.trust_code)": settings.get("objective.trust_code"),
    }
    for what, runs in code.items():
        if runs:
            raise UntrustedCode(source, what)


def merged(defaults: Settings, kept: Settings, named: Settings) -> Settings:
    """A setting that came after `kept` was stored gets the value that leaves the run as it was."""
    whole_sections = [section for section in OPEN_SECTIONS if any(is_under(key, [section]) for key in kept)]
    values = with_earlier_values(RunConfig, nested(kept | named))
    if "model" in whole_sections and isinstance(values["model"], dict):
        values["model"] = stored_model_settings(values["model"])
    return {key: value for key, value in defaults.items() if not is_under(key, whole_sections)} | as_settings(values)


def with_options_as_first_used(command: Composed, recorded: dict[str, Settings]) -> Settings:
    """The command's settings, with each shipped file as it was when the run first used it."""
    named = dict(command.named)
    for option in command.options.keys() & recorded.keys():
        then = recorded[option]
        for key, value in command.options[option].items():
            if key in named and named[key] == value and key not in command.typed:
                del named[key]
                named |= {key: then[key]} if key in then else {}
    return named
