"""Imports code that the user names in the config."""

import importlib
import sys
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError


def import_named(reference: str, key: str) -> Any:
    """`reference` is `module:name`, and is the value of the setting `key`. None if the module has no such name."""
    module, _, name = reference.partition(":")
    if str(Path.cwd()) not in sys.path and not module.startswith("asr_train."):
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name, None)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UserError(f"{key}={reference}: {error}. Run from its folder, or set PYTHONPATH.") from error
