"""Chooses among the splits of a folder that holds several."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from asr_train.core.errors import UserError, some, suggest
from asr_train.data.formats.source import DataSource, Use
from asr_train.storage.paths import DataPath

logger = logging.getLogger(__name__)

T = TypeVar("T")

UNNAMED = ""  # `datasets` calls such a split train, whatever it is for
_NAMES_BY_USE = {
    "train": ("train", "training"),
    "valid": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
USUAL_NAMES = [name for names in _NAMES_BY_USE.values() for name in names]
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(USUAL_NAMES)})(?![a-z])", re.IGNORECASE)


def chosen_split(source: DataSource, splits: Mapping[str, T]) -> T:
    """The split that is named, or the only one, or the one whose name says that it is for this use."""
    named = source.options.split
    use = source.options.use
    source.dependencies.used_options.add("split")
    if named == "train" and UNNAMED in splits:
        return splits[UNNAMED]
    if named:
        synonyms = next((names for names in _NAMES_BY_USE.values() if named in names), ())
        named = next((name for name in (named, *synonyms) if name in splits), named)
        if named not in splits:
            known = [each or "train" for each in splits]
            raise UserError(f"{source.path} has no split '{named}'. {suggest(named, known)}")
        return splits[named]
    if len(splits) == 1:
        (source.dependencies.only_split,) = splits
        return next(iter(splits.values()))
    fitting = [name for name in splits if use and name.lower() in _NAMES_BY_USE[use]]
    if "test" in fitting:  # beside which `eval` is for validation
        fitting = ["test"]
    if len(fitting) != 1:
        raise UserError(
            f"{source.path} has the splits {some(sorted(splits), 30)}. Name one, with {{path:FOLDER,split:NAME}} in "
            "training or with --split, or give the path of its own files."
        )
    source.dependencies.chose_by_use = True
    source.note(f"Of {source.path}, the split '{fitting[0]}' is read.", logging.INFO)
    return splits[fitting[0]]


def require_no_gap(shards: Sequence[DataPath]) -> None:
    """Refuses numbered files of which one is missing, as after a download that stopped. They count from 0 or 1."""
    by_number = {}
    for path in shards:
        numbered = re.fullmatch(r"\D*(\d{1,9})\D*", path.name)
        if numbered:
            by_number[int(numbered[1])] = path
    for number, path in sorted(by_number.items()):
        if number > 1 and number - 1 not in by_number:
            raise UserError(
                f"{path.parent} lacks the file that comes before {path.name}. Fetch it, or name the files to read "
                "with a pattern such as {0..9}."
            )


def warn_of_misuse(path: str, only_split: str, use: Use | None) -> None:
    """Warns if a lone split is trained on though it is a test set, or the reverse.

    It is no error, since a set that is uploaded by itself gets the name train, and some validate on test.
    """
    name = only_split.lower()
    if not use or name not in USUAL_NAMES:
        return
    if use == "valid" and name in _NAMES_BY_USE["train"]:  # a run holds out a part of what it also trains on
        return
    is_training = use == "train"
    if is_training != (name in _NAMES_BY_USE["train"]):
        logger.warning(
            "%s has only the split '%s', which is now used for %s. If that is meant, name the split to silence this.",
            path,
            only_split,
            "training" if is_training else "scoring",
        )
