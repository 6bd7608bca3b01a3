"""Which stored settings a command takes over: all that it does not name, unless it names their replacement."""

from collections.abc import Collection

from asr_train.config.compose import Composed, is_shipped, key_of
from asr_train.config.settings import DEEP_SUBSAMPLING, OPEN_SECTIONS, Settings, as_settings, is_under, nested
from asr_train.config.stored import CommandRecord
from asr_train.core.errors import UntrustedCode
from asr_train.models.families import BUILT_IN

_PRECISION = ("use_fp16", "use_bf16", "auto_precision")
_KIND_OF_MODEL = ("model.family", "model.ctc_weight", "model.decoder_layers", "model.transducer")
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
    """`dropped` has further prefixes that are not taken over."""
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
    whole_sections = [section for section in OPEN_SECTIONS if any(is_under(key, [section]) for key in kept)]
    values = nested(kept | named)
    return {key: value for key, value in defaults.items() if not is_under(key, whole_sections)} | as_settings(values)


def named_settings(command: Composed, record: CommandRecord | None = None, stored: Settings | None = None) -> Settings:
    """What the command itself asks for.

    A bundle that the run has used before asks for nothing again, except for what the user has since changed in a file
    of their own. So it undoes no argument that is now forgotten, and a new release's version of it changes no run.
    Nor does a shipped one set what is newer than the run's `stored` settings, even if it is not on record as used.
    """
    keys = set(command.named)
    record = record or CommandRecord()
    for bundle, now in command.bundles.items():
        from_base = command.base.keys if key_of(bundle) == "exp" else frozenset()
        if bundle not in record.bundles:
            may_set_any = stored is None or not is_shipped(bundle)
            asked = {key for key in now if may_set_any or key in (stored or ()) or is_under(key, OPEN_SECTIONS)}
            if stored and not record.is_known and DEEP_SUBSAMPLING in from_base and DEEP_SUBSAMPLING not in stored:
                # The run is taken to be one of this experiment before its retuning, unless the kind of model differs.
                asked -= {key for key in from_base if not is_under(key, _KIND_OF_MODEL)}
            keys |= asked
        elif not is_shipped(bundle):
            before = record.bundles[bundle]
            changed = {key for key, value in now.items() if value != before.get(key) or "${" in str(value)}
            keys |= changed - from_base if record.base in (None, command.base.name) else changed
    return {key: value for key, value in command.values.items() if key in keys}
