"""How every file and folder is written: under another name until it is whole and on the disk, and then renamed."""

import errno
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.storage.files import locked

STAGING = ".asr-train-partial"  # in the name of whatever is still being written
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(UserError):
    def __init__(self, path: object, error: OSError) -> None:
        remedy = "Mend that or choose another place"
        if error.errno in NO_SPACE:
            remedy = "Free some space"
        super().__init__(f"Cannot write {path}: {error.strerror or error}. {remedy}, then run the command again.")


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns the system's refusal into a message that names `path`."""
    try:
        yield
    except (BrokenPipeError, UserError):
        raise
    except OSError as error:
        raise WriteError(path, error) from error
    except Exception as error:
        # safetensors and tokenizers pass the system's error on only as text.
        found = re.search(r"\(os error (\d+)\)", str(error))
        if not found:
            raise
        code = int(found[1])
        raise WriteError(path, OSError(code, os.strerror(code))) from error


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields where to write what then replaces `path`, or the file that it links to. The permissions are kept."""
    target = resolved(path)
    staged = target.with_name(f"{STAGING}-{uuid.uuid4().hex[:8]}")
    with writing(path):
        try:
            yield staged
            if target.is_file() and filecmp.cmp(staged, target, shallow=False):
                return  # an untouched file keeps what depends on its time, such as a manifest's index
            sync(staged)
            if target.exists():
                _set_mode(staged, target.stat().st_mode & 0o777)
            try:
                staged.replace(target)
            except OSError as error:
                if error.errno != errno.EBUSY:  # a file that is mounted, as into a container, cannot be replaced
                    raise
                shutil.copyfile(staged, target)
            sync(target.parent)
        finally:
            with suppress(OSError):
                staged.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `path`. That must be absent or empty, or link to such a place."""
    target = resolved(path)
    # A folder that exists is filled from within, since it may be a mount point or have permissions of its own.
    fills = target.is_dir()
    if fills:
        staging = target / STAGING
    else:
        staging = target.with_name(f"{STAGING}-{target.name[:100]}")
    staged = staging / "content"
    with writing(path), ExitStack() as stack:
        staging.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(locked(staging / "lock", wait=False))
        except BlockingIOError:
            raise UserError(f"Another command is writing {path}. Wait for it, or choose another name.") from None
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        shutil.rmtree(staged, ignore_errors=True)  # what a killed command left
        staged.mkdir()
        file_mode = staged.stat().st_mode & 0o666  # as the umask has it; some libraries make private files
        yield staged
        for each in staged.rglob("*"):
            if each.is_file():
                _set_mode(each, file_mode)
            sync(each)
        if holds_anything(target):
            raise UserError(f"{path} has been filled by something else meanwhile. Choose another name.")
        if fills:  # the JSON files say what a folder is, so they come last
            for each in sorted(staged.iterdir(), key=lambda each: ".json" in each.name):
                each.rename(target / each.name)
            sync(target)
        else:
            staged.rename(target)
            sync(target.parent)


def replace_text(path: Path, text: str) -> None:
    with new_file(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    replace_text(path, text.encode(errors="backslashreplace").decode())  # a file's name need not be UTF-8


def sync(path: Path) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def resolved(path: Path) -> Path:
    """The path without links. For a loop of them `Path.resolve` would raise, where using this gives the usual error."""
    return Path(os.path.realpath(path))


def holds_anything(path: Path) -> bool:
    """Whether there is anything at the path but an empty folder."""
    if path.is_dir():
        return any(each.name != STAGING for each in path.iterdir())
    return os.path.lexists(path)


def set_aside(path: Path, label: str = "earlier") -> Path:
    """Frees a name without deleting anything."""
    target = _unused_name(path, label)
    with writing(target):
        return path.rename(target)


def copy_aside(path: Path, label: str) -> Path:
    """Keeps a copy of a file that must stay in its place until its successor is whole."""
    target = _unused_name(path, label)
    with new_file(target) as staged:
        shutil.copyfile(path, staged)
        _set_mode(staged, path.stat().st_mode & 0o777)
    return target


def _unused_name(path: Path, label: str) -> Path:
    candidate = path.with_name(f"{path.name}.{label}")
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}.{label}-{number}")
    return candidate


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # some file systems have no permissions
        path.chmod(mode)
