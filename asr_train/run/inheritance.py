"""Which stored settings a command takes over: all that it does not name, unless it names their replacement."""

from collections.abc import Collection

from asr_train.core.errors import UntrustedCode
from asr_train.core.schema import with_earlier_values
from asr_train.models.families import BUILT_IN, stored_model_settings
from asr_train.run.compose import Composed, is_shipped, key_of
from asr_train.run.config import RunConfig
from asr_train.run.settings import DEEP_SUBSAMPLING, OPEN_SECTIONS, Settings, as_settings, is_under, nested

_PRECISION = ("use_fp16", "use_bf16", "auto_precision")
_HEADS = ("model.family", "model.ctc_weight", "model.decoder_layers", "model.transducer")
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
    """A setting that `kept` lacks, because a later release added it, gets the value that has the old behaviour."""
    whole_sections = [section for section in OPEN_SECTIONS if any(is_under(key, [section]) for key in kept)]
    values = with_earlier_values(RunConfig, nested(kept | named))
    if "model" in whole_sections and isinstance(values["model"], dict):
        values["model"] = stored_model_settings(values["model"])
    return {key: value for key, value in defaults.items() if not is_under(key, whole_sections)} | as_settings(values)


def named_settings(command: Composed, used_before: dict[str, Settings], stored: Settings | None = None) -> Settings:
    """What the command itself asks for.

    A bundle that the run has used before asks for nothing again, except for what the user has since changed in a file
    of their own. So it undoes no argument that is now forgotten, and a new release's version of it changes no run.
    Nor does a shipped one set what is newer than the run's `stored` settings, even if it is not on record as used.
    """
    keys = set(command.named)
    for bundle, now in command.bundles.items():
        if bundle not in used_before:
            may_set_any = stored is None or not is_shipped(bundle)
            asked = {key for key in now if may_set_any or key in (stored or ()) or is_under(key, OPEN_SECTIONS)}
        elif is_shipped(bundle):
            continue
        else:
            asked = {key for key, value in now.items() if value != used_before[bundle].get(key) or "${" in str(value)}
        if _is_retuned_since(bundle, now, stored):
            asked = {key for key in asked if key in command.written or is_under(key, _HEADS)}
        keys |= asked
    return {key: value for key, value in command.values.items() if key in keys}


def _is_retuned_since(bundle: str, now: Settings, stored: Settings | None) -> bool:
    """The shipped experiments that took up deep subsampling got other sizes, rates and lengths with it."""
    return bool(key_of(bundle) == "exp" and stored and DEEP_SUBSAMPLING not in stored and now.get(DEEP_SUBSAMPLING))
