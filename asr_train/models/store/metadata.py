"""model.json, which describes a model folder. In the file, each local path is replaced by its label."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from asr_train import migrations
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.models.language import AUTO
from asr_train.models.store.privacy import with_paths_replaced
from asr_train.storage import local_paths
from asr_train.storage.files import read_json
from asr_train.storage.run_files import CHECKPOINTS
from asr_train.storage.writing import write_json, writing
from asr_train.text.normalise import Normaliser

FORMAT_VERSION = 2
METADATA = "model.json"


@dataclass(frozen=True)
class Excluded:
    """Weights that are left out of the folder, with the place to get them and the SHA-256 of each."""

    source: str
    hashes: dict[str, str]
    rename: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelMetadata:
    """The contents of model.json."""

    model: dict[str, Any]
    text: Normaliser = field(default_factory=Normaliser)
    excluded: Excluded | None = None
    sources: dict[str, str] = field(default_factory=dict)  # of the pretrained parts
    left_in_sources: dict[str, str] = field(default_factory=dict)  # pretrained weights left out, with their SHA-256
    decoding: dict[str, Any] = field(default_factory=dict)
    averaged_steps: list[int] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    revisions: dict[str, str] = field(default_factory=dict)  # the commits of the sources that are on the Hub
    training: dict[str, Any] = field(default_factory=dict)  # data, settings and scores, for the model card
    state: dict[str, Any] = field(default_factory=dict)  # what the run found out, as opposed to what was set

    @property
    def language(self) -> str | None:
        """The model's own language, whether it was set or found."""
        language = self.model.get("language") or self.state.get("language")
        if language == AUTO:
            return None
        return language

    @property
    def left_out(self) -> list[str]:
        """The names of the weights that the folder does not hold."""
        if self.excluded:
            return [*self.excluded.hashes, *self.left_in_sources]
        return list(self.left_in_sources)


def require_known_version(values: Any, path: Path, newest: int = FORMAT_VERSION) -> None:
    version = None
    if isinstance(values, dict):
        version = values.get("format_version")
    if version not in range(1, newest + 1):
        raise UnknownVersion(
            f"{path} has format version {version}, but this release reads up to version {newest}. Upgrade asr_train."
        )


class UnknownVersion(UserError):
    """A file of a later format. It is not damaged, so it must be left as it is."""


def read_metadata(folder: Path) -> ModelMetadata:
    """Reads a folder's model.json. Labels become paths again, where the model's run or this user has them on record."""
    values = read_json(folder / METADATA)
    require_known_version(values, folder / METADATA)
    try:
        stored = build(ModelMetadata, migrations.model_metadata(values))
    except UserError as error:
        raise UserError(f"{folder / METADATA}: {error}") from error
    recall = partial(local_paths.recall, folders=_runs_around(folder))
    recalled = with_paths_replaced(asdict(stored), recall)
    excluded = recalled["excluded"] and Excluded(**recalled["excluded"])
    return replace(
        stored, model=recalled["model"], sources=recalled["sources"], decoding=recalled["decoding"], excluded=excluded
    )


def write_metadata(folder: Path, metadata: ModelMetadata) -> None:
    """Writes model.json. Its paths go into the user's cache, so that the folder opens anywhere on this machine."""
    for path in _paths_in(metadata):
        local_paths.remember_in_the_cache(path)
    write_json(folder / METADATA, with_paths_replaced(asdict(metadata), local_paths.label_for))


def write_decoding(folder: Path, decoding: dict[str, Any]) -> None:
    """Replaces a folder's decoding settings, and nothing else. Their language model must be a file of the folder."""
    write_json(folder / METADATA, read_json(folder / METADATA) | {"decoding": decoding})


def record_paths(run: Path, metadata: ModelMetadata) -> None:
    """Records a model's paths in its run folder, so that the run's models open for anyone who can read that."""
    with writing(run / local_paths.RECORD):
        for path in _paths_in(metadata):
            local_paths.remember(path, run)


def _paths_in(metadata: ModelMetadata) -> list[str]:
    paths = []

    def collect(path: str) -> str:
        paths.append(path)
        return path

    with_paths_replaced(asdict(metadata), collect)
    return paths


def _runs_around(folder: Path) -> list[Path]:
    """Where the run folder is if this is its final/ or a checkpoint's model/, before and after links are followed."""
    runs = []
    for path in (folder.absolute(), folder.resolve()):
        above = path.parent.parent
        if above.name == CHECKPOINTS:
            runs.append(above.parent)
        else:
            runs.append(path.parent)
    return runs
