"""model.json, which describes a model folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_train import migrations
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.storage.files import read_json
from asr_train.storage.writing import write_json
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
        return self.model.get("language") or self.state.get("language")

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
    values = read_json(folder / METADATA)
    require_known_version(values, folder / METADATA)
    try:
        return build(ModelMetadata, migrations.model_metadata(values))
    except UserError as error:
        raise UserError(f"{folder / METADATA}: {error}") from error


def write_metadata(folder: Path, metadata: ModelMetadata) -> None:
    write_json(folder / METADATA, asdict(metadata))
