"""Traces of chosen steps, and keeping the garbage collector's pauses out of the others."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from asr_train.storage.run_files import PROFILE
from asr_train.storage.writing import new_file
from asr_train.training.stopping import StopRequest

logger = logging.getLogger(__name__)


@contextmanager
def manual_garbage_collection() -> Iterator[None]:
    """Turns automatic collection off. With it, each rank would pause at another step, and all would wait for each."""
    was_enabled = gc.isenabled()
    was_frozen = gc.get_freeze_count() > 0
    gc.disable()
    gc.collect()  # a teacher that only made transcripts is freed here
    gc.freeze()  # what exists by now lives for the whole run, and need not be scanned again
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def profiled(run: Path, step: int, rank: int, stop: StopRequest) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    trace = run / PROFILE / f"step-{step}-rank-{rank}.json"
    with stop.deferring_errors():
        trace.parent.mkdir(exist_ok=True)
        with new_file(trace) as staged:
            profiler.export_chrome_trace(str(staged))
        logger.info("Wrote the trace %s", trace)
