"""The `report` command."""

from argparse import Namespace
from pathlib import Path

from asr_train.cli.score_command import write_lines
from asr_train.core.errors import UserError
from asr_train.report.charts import save_png
from asr_train.report.page import render
from asr_train.report.run_log import read_run


def report(options: Namespace) -> None:
    runs = [read_run(name) for name in dict.fromkeys(options.runs)]
    out = options.out or str(Path(runs[0].name if len(runs) == 1 else ".", "report.html"))
    write_lines(out, [render(runs, not options.no_audio)])
    print(out)
    if options.png:
        try:
            save_png(runs, Path(options.png))
        except OSError as error:
            raise UserError(f"Cannot write {options.png}: {error.strerror}.") from error
        print(options.png)
