"""Writes the report about one or several runs."""

from collections.abc import Sequence
from pathlib import Path

from asr_train.report.charts import PICTURE, save_png
from asr_train.report.page import PAGE, render
from asr_train.report.run_log import read_run
from asr_train.storage.outputs import Outputs
from asr_train.storage.run_files import REPORT


def report(runs: Sequence[str], out: str | None = None, png: str | None = None, with_audio: bool = True) -> list[Path]:
    """Writes the page, and the curves as a picture if `png` names one. Returns the paths of what it wrote."""
    logs = [read_run(name) for name in dict.fromkeys(runs)]
    if out is None:
        folder = logs[0].name if len(logs) == 1 else "."
        out = str(Path(folder, REPORT))
    outputs = Outputs(other_inputs=runs)
    page = outputs.file(out, PAGE)
    picture = None if png is None else outputs.file(png, PICTURE)
    page.write([render(logs, with_audio)])
    if not picture:
        return [page.path]
    with picture.staged() as staged:
        save_png(logs, staged)
    return [page.path, picture.path]
