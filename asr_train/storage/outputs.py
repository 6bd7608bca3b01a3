"""Where a command may write what the user names.

An existing file is replaced only if it bears our mark. One that just looks like its kind may hold the user's work, so
it is set aside or, among the command's data, must already hold the result. Any other is refused.
"""

import filecmp
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.storage.run_files import owning_run
from asr_train.storage.writing import copy_aside, holds_anything, new_file, resolved, writing

logger = logging.getLogger(__name__)


class Kind(NamedTuple):
    """A kind of file that we write."""

    words: str  # such as "a report"
    start: bytes  # a pattern for how such a file begins
    is_marked: bool = False  # whether that start shows it to be a page of ours, which is only looked at, never edited


class OutputFile(NamedTuple):
    """A file that a command is to write."""

    path: Path
    kind: Kind
    is_among_data: bool = False  # whether it exists in a folder that the command reads, and so must not change

    def write(self, lines: Iterable[str]) -> None:
        with self.staged() as staged, staged.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields where to write. An earlier file that would be lost is set aside."""
        if _is_stream(self.path):
            with writing(self.path):
                yield self.path
            return
        target = resolved(self.path)
        with new_file(self.path) as staged:
            yield staged
            if self.is_among_data and not filecmp.cmp(staged, target, shallow=False):
                raise _among_the_data(self.path)
            if self._would_be_lost(staged):
                aside = copy_aside(target, "earlier")  # not renamed: it may be mounted, and hands on its mode
                logger.warning("The earlier %s differs and may hold your work, so it is now %s.", self.path, aside)

    def is_replaceable(self) -> bool:
        """Whether the existing file is empty or bears our mark."""
        return not self.path.stat().st_size or (self.kind.is_marked and self.looks_like_ours())

    def looks_like_ours(self) -> bool:
        with self.path.open("rb") as file:
            start = file.read(1 << 16) + file.readline(1 << 20)
        return not start or re.match(self.kind.start, start, re.DOTALL) is not None

    def _would_be_lost(self, successor: Path) -> bool:
        if not self.path.exists() or self.is_replaceable():
            return False
        return not filecmp.cmp(successor, self.path, shallow=False)


class Outputs:
    """Checks a command's outputs before its work starts."""

    def __init__(self, data: Iterable[str | None] = (), other_inputs: Iterable[str | None] = ()) -> None:
        """Any file within a folder of `data` may be one that is read."""
        self.data = [resolved(Path(each)) for each in data if each]
        self.inputs = self.data + [resolved(Path(each)) for each in other_inputs if each]
        self.taken: set[Path] = set()

    def file(self, name: str, kind: Kind) -> OutputFile:
        """Claims a file's name, or says why it cannot be written."""
        output = OutputFile(Path(name), kind)
        if name and _is_stream(output.path):
            return output
        with writing(name):
            target = self._take(name)
            if target.is_dir() or name.endswith("/"):
                raise UserError(f"{name} is a folder, but {kind.words} is a file. Name one.")
            if not target.parent.is_dir():
                raise UserError(f"Cannot write {name}: its folder does not exist. Create it.")
            if target.exists():
                output = self._existing(name, output)
                _require_writable(name, target)
            _require_writable(name, target.parent)
        return output

    def folder(self, name: str) -> Path:
        """Claims the name of a folder, which must be absent or empty."""
        with writing(name):
            target = self._take(name)
            if holds_anything(target):
                raise UserError(f"{name} exists and is not an empty folder. Remove it or choose another name.")
            nearest = next(each for each in (target, *target.parents) if each.exists())
            if not nearest.is_dir():
                raise UserError(f"Cannot write {name}: {nearest} is a file. Choose another name.")
            _require_writable(name, nearest)
        return Path(name).absolute()

    def require_unread(self, inputs: Iterable[str]) -> None:
        """Checks the outputs against inputs that show only once the data are opened, as a Kaldi `text` does."""
        both = self.taken.intersection(resolved(Path(each)) for each in inputs)
        if both:
            raise UserError(f"{both.pop()} is read by this command, so it cannot be its output. Choose another name.")

    def _existing(self, name: str, output: OutputFile) -> OutputFile:
        """Refuses an existing file that is not of its kind, and notes whether it lies among the data."""
        is_among_data = any(resolved(output.path).is_relative_to(each) for each in self.data)
        if output.looks_like_ours():
            return output._replace(is_among_data=is_among_data and not output.kind.is_marked)
        if is_among_data:
            raise _among_the_data(name)
        raise UserError(f"{name} exists and is not {output.kind.words} of ours. Remove it or choose another name.")

    def _take(self, name: str) -> Path:
        if not name:
            raise UserError("The name of an output is empty. Is a shell variable not set?")
        target = resolved(Path(name))
        if target.exists() and any(each.exists() and target.samefile(each) for each in self.inputs):
            raise UserError(f"{name} is an input of this command, so it cannot be its output. Choose another name.")
        run = owning_run(target)
        if run:
            raise UserError(f"{name} belongs to the run in {run}. Choose another name.")
        if target in self.taken:
            raise UserError(f"{name} is named for two outputs. Choose another name for one.")
        self.taken.add(target)
        return target


def _among_the_data(name: object) -> UserError:
    return UserError(f"{name} lies among this command's data, and may be read. Move it or choose another name.")


def _require_writable(name: str, place: Path) -> None:
    if not os.access(place, os.W_OK):
        raise UserError(f"Cannot write {name}: {place} is read-only. Choose another place.")


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a terminal or a descriptor of the shell, which holds nothing that could be lost."""
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+", str(path))
    with suppress(OSError):
        return bool(is_descriptor) or path.is_fifo() or path.is_char_device()
    return False
