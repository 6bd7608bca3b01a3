"""The `report` command."""

from argparse import Namespace
from pathlib import Path

from asr_train.report.charts import PICTURE, save_png
from asr_train.report.page import PAGE, render
from asr_train.report.run_log import read_run
from asr_train.storage.outputs import Outputs
from asr_train.storage.run_files import REPORT


def report(options: Namespace) -> None:
    runs = [read_run(name) for name in dict.fromkeys(options.runs)]
    outputs = Outputs(other_inputs=options.runs)
    beside_the_runs = str(Path(runs[0].name if len(runs) == 1 else ".", REPORT))
    page = outputs.file(beside_the_runs if options.out is None else options.out, PAGE)
    picture = None if options.png is None else outputs.file(options.png, PICTURE)
    page.write([render(runs, not options.no_audio)])
    print(page.path)
    if picture:
        with picture.staged() as staged:
            save_png(runs, staged)
        print(picture.path)
