"""Where a command may write what the user names. It replaces only a file that it made, and that is still as it was."""

import filecmp
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.storage.files import cache_folder
from asr_train.storage.run_files import owning_run
from asr_train.storage.writing import holds_anything, new_file, resolved, set_aside, writing

logger = logging.getLogger(__name__)


class Kind(NamedTuple):
    """A kind of file that we write."""

    words: str  # such as "a report"
    start: bytes  # a pattern for how such a file begins
    is_marked: bool = False  # whether that start shows it to be a page of ours, which is only looked at, never edited


class OutputFile(NamedTuple):
    path: Path
    kind: Kind

    def write(self, lines: Iterable[str]) -> None:
        with self.staged() as staged, staged.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields where to write. An earlier file is set aside, unless it is on record as ours or has the same bytes."""
        if _is_stream(self.path):
            with writing(self.path):
                yield self.path
            return
        target = resolved(self.path)
        with new_file(self.path) as staged:
            yield staged
            is_other = target.exists() and target.stat().st_size and not filecmp.cmp(staged, target, shallow=False)
            if is_other and not self.is_on_record():
                logger.warning("%s may not be ours, so it is now %s.", self.path, set_aside(target))
        with suppress(OSError, UserError):  # without the record, the next command sets the file aside
            self._record().parent.mkdir(exist_ok=True)
            self._record().write_bytes(self._digest())

    def is_on_record(self) -> bool:
        """Whether we wrote these very bytes here, as this kind of file."""
        with suppress(OSError, UserError):
            return self._record().read_bytes() == self._digest()
        return False

    def looks_like_ours(self) -> bool:
        with self.path.open("rb") as file:
            start = file.read(1 << 16) + file.readline(1 << 20)
        return not start or re.match(self.kind.start, start, re.DOTALL) is not None

    def _record(self) -> Path:
        return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(resolved(self.path))).hexdigest()[:32]

    def _digest(self) -> bytes:
        with self.path.open("rb") as file:
            return self.kind.words.encode() + hashlib.file_digest(file, "sha256").digest()


class Outputs:
    """Checks a command's outputs before its work starts."""

    def __init__(self, data: Iterable[str | None] = (), other_inputs: Iterable[str | None] = ()) -> None:
        """Any file within a folder of `data` may be one that is read."""
        self.data = [resolved(Path(each)) for each in data if each]
        self.inputs = self.data + [resolved(Path(each)) for each in other_inputs if each]
        self.taken: set[Path] = set()

    def file(self, name: str, kind: Kind) -> OutputFile:
        output = OutputFile(Path(name), kind)
        if name and _is_stream(output.path):
            return output
        with writing(name):
            target = self._take(name)
            if target.is_dir() or name.endswith("/"):
                raise UserError(f"{name} is a folder, but {kind.words} is a file. Name one.")
            if not target.parent.is_dir():
                raise UserError(f"Cannot write {name}: its folder does not exist. Create it.")
            if target.exists() and not output.is_on_record():
                if any(target.is_relative_to(each) for each in self.data):
                    raise UserError(f"{name} lies among this command's data, and may be read. Choose another name.")
                if not output.looks_like_ours():
                    raise UserError(f"{name} exists and is not {kind.words} of ours. Remove it or choose another name.")
            _require_writable(name, target.parent, *[target] * target.exists())
        return output

    def folder(self, name: str) -> Path:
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
        """For inputs that show only once the data are opened, such as the `text` beside a `wav.scp`."""
        both = self.taken.intersection(resolved(Path(each)) for each in inputs)
        if both:
            raise UserError(f"{both.pop()} is read by this command, so it cannot be its output. Choose another name.")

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


def _require_writable(name: str, *places: Path) -> None:
    for place in places:
        if not os.access(place, os.W_OK):
            raise UserError(f"Cannot write {name}: {place} is read-only. Choose another place.")


def _is_stream(path: Path) -> bool:
    """A pipe, a terminal or a descriptor that the shell has opened holds nothing that could be lost."""
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+", str(path))
    with suppress(OSError):
        return bool(is_descriptor) or path.is_fifo() or path.is_char_device()
    return False
