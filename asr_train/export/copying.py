"""Copies an example program into an export, with the modules of this package that it needs."""

import ast
import re
import shutil
from importlib.metadata import distribution
from pathlib import Path

from asr_train.audio.speech import model_file

PROGRAM = "transcribe.py"
COPIED_PACKAGE = "asr_runtime"

_PACKAGE = Path(__file__).parents[1]
_PREAMBLE = f"""
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.dont_write_bytecode = True  # compiled files hold local paths, and this folder may be shared
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # for {COPIED_PACKAGE}
"""


def copy_example(name: str, folder: Path) -> None:
    example = _PACKAGE / f"export/examples/for_{name.replace('-', '_')}.py"
    docstring, end, code = _renamed(example).partition('\n"""\n')
    (folder / PROGRAM).write_text(docstring + end + _PREAMBLE + code, encoding="utf-8")
    for module in imported_modules(example):
        within = module.relative_to(_PACKAGE)
        copy = folder / COPIED_PACKAGE / within
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_renamed(module), encoding="utf-8")
        for package in within.parents:
            (folder / COPIED_PACKAGE / package / "__init__.py").touch()
    _copy_speech_detector(folder / COPIED_PACKAGE / "audio")


def imported_modules(file: Path) -> set[Path]:
    """The files of ours that a file imports at its top level, and those that they do."""
    found: set[Path] = set()
    unread = [file]
    while unread:
        for name in _imported_names(unread.pop()):
            module = _PACKAGE.parent.joinpath(*name.split(".")).with_suffix(".py")
            if name.startswith(f"{_PACKAGE.name}.") and module.is_file() and module not in found:
                found.add(module)
                unread.append(module)
    return found


def _imported_names(file: Path) -> list[str]:
    """What a file's `from` statements may import as modules."""
    names = []
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            names.append(statement.module)
            names += [f"{statement.module}.{each.name}" for each in statement.names]
    return names


def _renamed(file: Path) -> str:
    return re.sub(rf"(?m)^(\s*from ){_PACKAGE.name}\b", rf"\1{COPIED_PACKAGE}", file.read_text(encoding="utf-8"))


def _copy_speech_detector(folder: Path) -> None:
    """Copies the detector's network with its licence, since the package that holds them would install torch."""
    shutil.copyfile(model_file(), folder / model_file().name)
    licence = distribution("silero-vad").read_text("licenses/LICENSE")
    (folder / "SILERO_LICENSE").write_text(licence or "MIT, see the package silero-vad\n", encoding="utf-8")
