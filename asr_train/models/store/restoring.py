"""Gives a stored model all of its weights. Those that its folder leaves out are found by their hashes."""

import logging
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from asr_train.core.errors import UntrustedCode, UserError, some
from asr_train.models.contract import Recogniser
from asr_train.models.store.folder import build_model, load_weights, read_verified
from asr_train.models.store.metadata import METADATA, Excluded, ModelMetadata, read_metadata
from asr_train.models.store.weights import OtherWeights, checked_by_hash, rename_weights, weight_values
from asr_train.storage.run_files import FINAL
from asr_train.storage.writing import set_aside_from

logger = logging.getLogger(__name__)

T = TypeVar("T")
Place = TypeVar("Place")


class Places(NamedTuple):
    """Where to look for a model's sources, besides where it recorded them."""

    named: Sequence[str] = ()  # each of these must prove to be one
    possible: Sequence[str] = ()
    how_to_name: str = "--weights-from PATH (in Python, weights_from=PATH)"

    def candidates(self, recorded: str) -> list[str]:
        set_aside = map(str, set_aside_from(Path(recorded))) if Path(recorded).is_absolute() else ()
        return list(dict.fromkeys([*self.named, recorded, *set_aside, *self.possible]))


def restore(
    folder: Path, metadata: ModelMetadata, trust_code: bool, places: Places
) -> tuple[Recogniser, ModelMetadata]:
    """The metadata that it returns have the sources where they were found."""
    model, weights, found = _with_left_out(folder, metadata, places, trust_code)
    model = model or build_model(folder, metadata, trust_code)
    load_weights(model, weights, folder)
    return model, found


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """Of a model folder, with those that it leaves out; or of a file, or another folder of safetensors."""
    if not (path / METADATA).is_file():
        return read_verified(path)
    return _with_left_out(
        path, read_metadata(path), Places(how_to_name="a symbolic link at the old one"), trust_code=False
    )[1]


def first_that_works(attempt: Callable[[Place], T], places: Iterable[Place], telling: type = UserError) -> T:
    """If none does, the first error of the `telling` kind is raised, or else the first of all."""
    errors = []
    for place in places:
        try:
            return attempt(place)
        except UntrustedCode:
            raise
        except UserError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, telling)), errors[0])


def _with_left_out(
    folder: Path, metadata: ModelMetadata, places: Places, trust_code: bool
) -> tuple[Recogniser | None, Mapping[str, Tensor], ModelMetadata]:
    """Also returns the model, if it had to be built to open its pretrained sources."""
    own = read_verified(folder)
    excluded = metadata.excluded
    parts = metadata.sources if metadata.left_in_sources else {}
    recorded = [*parts.values(), *([excluded.source] if excluded else [])]

    def attempt(sources: Sequence[str]) -> tuple[Recogniser | None, Mapping[str, Tensor], ModelMetadata]:
        model = None
        found = metadata
        weights: list[Any] = [own]
        gone = [each for each in sources if Path(each).is_absolute() and not Path(each).exists()]
        if gone:
            raise UserError(f"{gone[0]} is gone.")
        if excluded:
            here = replace(excluded, source=str(_model_in(Path(sources[-1]).absolute())))
            found = replace(found, excluded=here)
            weights.append(_from_excluded(here, folder))
        if metadata.left_in_sources:
            moved = dict(zip(parts, sources, strict=False))
            commits = {key: commit for key, commit in found.revisions.items() if moved.get(key) == parts.get(key)}
            model = build_model(folder, replace(found, sources=moved, revisions=commits), trust_code)
            found = replace(found, sources=model.sources, revisions=commits | model.revisions)
            weights.append(checked_by_hash(weight_values(model), found.left_in_sources, " or ".join(moved.values())))
        for before, now in zip(recorded, sources, strict=True):
            if before != now:
                logger.info("The weights that came from %s are in %s.", before, now)
        return model, ChainMap(*weights), found

    choices = [each for each in product(*map(places.candidates, recorded)) if set(places.named) <= set(each)]
    if not choices:
        raise UserError(f"{folder} takes weights from {len(recorded)} source(s), so {places.named[-1]} is not needed.")
    try:
        choices.sort(key=lambda sources: sum(map(operator.ne, sources, recorded)))  # the fewest moves first
        return first_that_works(attempt, choices, OtherWeights if places.named else UserError)
    except UntrustedCode:
        raise
    except UserError as error:
        raise UserError(
            f"{folder} leaves out {some(metadata.left_out, 2)}, which came from {' and '.join(recorded)}. {error} "
            f"Put the source back, or name its new place with {places.how_to_name}."
        ) from error


def _model_in(path: Path) -> Path:
    """A run folder or a checkpoint stands for its model."""
    return next((each for each in (path / FINAL, path / "model") if (each / METADATA).is_file()), path)


def _from_excluded(excluded: Excluded, folder: Path) -> Mapping[str, Tensor]:
    source = Path(excluded.source)
    if not source.exists() or source.resolve() == folder.resolve():
        raise UserError(f"{source} is gone.")
    return checked_by_hash(rename_weights(read_weights(source), excluded.rename), excluded.hashes, str(source))
