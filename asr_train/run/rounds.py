"""The runs that come before one with data.unlabelled. Each is a whole run, whose model labels the audio for the next.

All of them begin at the run's own start. So a round's mistakes reach the next one only through its labels.
"""

from dataclasses import asdict, replace
from pathlib import Path

from asr_train.config.job import Job
from asr_train.config.schema import RunConfig, run_config
from asr_train.config.settings import OF_THE_MACHINE, as_settings, is_under, nested
from asr_train.config.stored import read_config
from asr_train.core.errors import UserError, some
from asr_train.data.unlabelled import START, LabellingConfig
from asr_train.storage.run_files import CONFIG, FINAL, has_begun, saved_steps

_ROUNDS = "rounds"
_OF_THE_LABELS = (
    "model.family",
    "model.pretrained",
    "init_from.path",
    "data.train",
    "data.unlabelled",
    "labelling",
    "seed",
)


def earlier_configs(config: RunConfig) -> list[RunConfig]:
    """The runs before this one, in their order. The first is on the transcribed data alone, if those must teach."""
    if not config.data.unlabelled:
        return []
    labelling = config.labelling
    configs = []
    if labelling.teacher == "auto" and config.data.train:
        transcribed = replace(config, data=replace(config.data, unlabelled=None), labelling=LabellingConfig())
        configs.append(_as_round(transcribed, 0))
    for number in range(1, labelling.rounds):
        own = replace(labelling, teacher=_last_model(configs, labelling), rounds=1)
        if configs:  # whose model is of the config's own class
            own = replace(own, trust_code=True)
        configs.append(_as_round(replace(config, labelling=own), number))
    return configs


def teacher_of(config: RunConfig) -> str:
    """The model that labels this run's audio, or `START`."""
    return _last_model(earlier_configs(config), config.labelling)


def earlier_jobs(job: Job) -> list[Job]:
    """The runs that must finish before this one can begin. One that has begun has its labels, and needs none."""
    folder = Path(job.config.output_dir)
    if job.config.resume not in ("auto", "never") or (job.config.resume == "auto" and _has_labels(folder)):
        return []
    return [Job(_as_it_began(config), job.record) for config in earlier_configs(job.config)]


def as_one_round(job: Job) -> Job:
    """The job with its first teacher, and without the runs before it."""
    labelling = replace(job.config.labelling, teacher=_last_model([], job.config.labelling), rounds=1)
    return replace(job, config=replace(job.config, labelling=labelling))


def _has_labels(folder: Path) -> bool:
    return has_begun(folder) and (bool(saved_steps(folder)) or (folder / FINAL).is_dir())


def _as_round(config: RunConfig, number: int) -> RunConfig:
    return replace(config, output_dir=str(Path(config.output_dir, _ROUNDS, str(number))))


def _last_model(configs: list[RunConfig], labelling: LabellingConfig) -> str:
    if configs:
        return str(Path(configs[-1].output_dir, FINAL))
    if labelling.teacher == "auto":
        return START
    return labelling.teacher


def _as_it_began(config: RunConfig) -> RunConfig:
    """A round that goes on keeps the values that it chose for `auto`."""
    folder = Path(config.output_dir)
    if config.resume == "never" or not saved_steps(folder):
        return config
    stored = as_settings(read_config(folder / CONFIG))
    settings = as_settings(asdict(config))
    changed = [key for key in settings if is_under(key, _OF_THE_LABELS) and settings[key] != stored.get(key)]
    if changed:
        raise UserError(
            f"{folder} began with another {some(changed)}. Undo that, or remove {folder.parent} to start anew."
        )
    chosen = {
        key: stored[key] for key, value in settings.items() if value == "auto" and not is_under(key, OF_THE_MACHINE)
    }
    return run_config(nested(settings | chosen))
