"""Traces of chosen steps, and keeping the garbage collector's pauses out of the others."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

logger = logging.getLogger(__name__)


@contextmanager
def manual_garbage_collection() -> Iterator[None]:
    """Left alone, each rank would pause at another step, and all would wait for each."""
    was_enabled, was_frozen = gc.isenabled(), gc.get_freeze_count() > 0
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
def profiled(run: Path, step: int, rank: int) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    trace = run / "profile" / f"step-{step}-rank-{rank}.json"
    trace.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(trace))
    logger.info("Wrote the trace %s", trace)
