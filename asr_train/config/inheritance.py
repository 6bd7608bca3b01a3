"""Which stored settings a command takes over: all that it does not name, unless it names their replacement."""

from collections.abc import Collection

from asr_train.config.compose import Composed, is_shipped, key_of
from asr_train.config.settings import OPEN_SECTIONS, Settings, as_settings, is_under, nested
from asr_train.config.stored import CommandRecord
from asr_train.core.errors import UntrustedCode
from asr_train.models.families import BUILT_IN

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


def inherited(stored: Settings, named: Settings, dropped: Collection[str]) -> Settings:
    """The stored settings that a command takes over. `dropped` has further prefixes that it does not."""
    changed = {key for key, value in named.items() if key not in stored or value != stored[key]}
    replaced = {*changed, *dropped}
    for choices, dependents in _DEPENDENTS.items():
        if any(key in named and named[key] != stored.get(key) for key in choices):
            replaced.update(dependents)
    return {key: value for key, value in stored.items() if not is_under(key, replaced)}


def require_trust(settings: Settings, source: object) -> None:
    """Refuses stored settings that would run code."""
    family = str(settings.get("model.family", "conformer"))
    reward = str(settings.get("objective.reward"))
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
    """The kept and the named settings over the defaults. A kept model or objective takes no default's keys."""
    whole_sections = [section for section in OPEN_SECTIONS if any(is_under(key, [section]) for key in kept)]
    remaining = {key: value for key, value in defaults.items() if not is_under(key, whole_sections)}
    return remaining | as_settings(nested(kept | named))


def named_settings(command: Composed, record: CommandRecord | None = None) -> Settings:
    """The settings that the command itself asks for.

    A bundle that the run has used before asks for nothing again, except for what the user has since changed in a file
    of their own. So it undoes no argument that is now forgotten, and a change to a shipped file changes no run.
    """
    record = record or CommandRecord()
    keys = set(command.named)
    for bundle in command.bundles:
        keys |= _asked_by(bundle, command, record)
    return {key: value for key, value in command.values.items() if key in keys}


def _asked_by(bundle: str, command: Composed, record: CommandRecord) -> set[str]:
    now = command.bundles[bundle]
    if bundle not in record.bundles:
        asked = set(now)
        has_used_the_base = command.base.name in record.bundles
    elif is_shipped(bundle):
        return set()
    else:
        before = record.bundles[bundle]
        asked = {key for key, value in now.items() if value != before.get(key) or "${" in str(value)}
        has_used_the_base = record.base in (None, command.base.name)
    if key_of(bundle) == "exp" and has_used_the_base:
        return asked - command.base.keys
    return asked
