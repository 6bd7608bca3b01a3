"""Writes the report about one or several runs."""

from collections.abc import Sequence
from pathlib import Path

from asr_train.report.charts import PICTURE, save_png
from asr_train.report.page import PAGE, write_shareable, write_whole
from asr_train.report.run_log import read_run
from asr_train.storage.outputs import Outputs
from asr_train.storage.run_files import REPORT


def report(runs: Sequence[str], out: str | None = None, png: str | None = None, with_audio: bool = True) -> list[Path]:
    """Writes the page, and the curves as a picture if `png` names one. Returns the paths of what it wrote.

    Only a page that `out` names holds transcripts and recordings. Any other shows them from a folder beside it.
    """
    logs = [read_run(name) for name in dict.fromkeys(runs)]
    write = write_whole
    if out is None:
        write = write_shareable
        folder = logs[0].name if len(logs) == 1 else "."
        out = str(Path(folder, REPORT))
    outputs = Outputs(other_inputs=runs)
    page = outputs.file(out, PAGE)
    picture = None if png is None else outputs.file(png, PICTURE)
    write(page, logs, with_audio)
    if not picture:
        return [page.path]
    with picture.staged() as staged:
        save_png(logs, staged)
    return [page.path, picture.path]
