"""The programs that exports carry as transcribe.py. Each stands alone."""

import shutil
from pathlib import Path


def copy_example(name: str, folder: Path) -> None:
    shutil.copyfile(Path(__file__).with_name(f"for_{name}.py"), folder / "transcribe.py")
