"""A process that `compare` starts for one model. It gets the folder that holds its job."""

import sys
from pathlib import Path

from asr_train.cli.main import guarded, let_threads_sleep_on_busy_cores
from asr_train.cli.process import keep_freed_memory
from asr_train.tools.compare.decoding import work

if __name__ == "__main__":
    let_threads_sleep_on_busy_cores()
    keep_freed_memory()
    guarded(lambda: work(Path(sys.argv[1])))
