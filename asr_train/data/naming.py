"""Names that keep clips apart where their IDs or their files' names are the same."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath


def repeat_numbers(ids: Iterable[str], is_given: Callable[[str], bool]) -> Iterator[int]:
    """A number for each ID: 0 for its first use, then 2, 3 and so on. None makes a name that `is_given` already."""
    latest: dict[str, int] = {}
    for key in ids:
        if key not in latest:
            latest[key] = 1
            yield 0
            continue
        latest[key] += 1
        while is_given(numbered(key, latest[key])):
            latest[key] += 1
        yield latest[key]


def numbered(key: str, number: int) -> str:
    if number:
        return f"{key}#{number}"
    return key


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Each file's stem, with as many of its folders as tell it from the others, and its suffix if they do not."""
    files = [PurePath(os.path.abspath(path)) for path in paths]  # noqa: PTH100, as links must not be followed
    by_stem = defaultdict(set)
    for file in files:
        by_stem[file.stem].add(file)
    names: dict[PurePath, str] = {}
    for namesakes in by_stem.values():
        names |= _told_apart(namesakes)
    return [names[file] for file in files]


def _told_apart(files: set[PurePath]) -> dict[PurePath, str]:
    """Names for different files that have one stem."""
    in_folder = Counter(file.parent for file in files)
    depth = 0
    while len({_last_parts(folder, depth) for folder in in_folder}) < len(in_folder):
        depth += 1
    names = {}
    for file in files:
        own_name = file.stem
        if in_folder[file.parent] > 1:
            own_name = file.name
        names[file] = "/".join([*_last_parts(file.parent, depth), own_name])
    return names


def _last_parts(folder: PurePath, count: int) -> tuple[str, ...]:
    parts = folder.parts[1:]
    return parts[max(len(parts) - count, 0) :]
