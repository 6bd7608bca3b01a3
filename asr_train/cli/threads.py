"""How the threads of a command wait for each other. It must be decided before torch is imported."""

import logging
import os
import sys

import psutil

from asr_train.data.loading.parallel import usable_cores

logger = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.1


def yield_to_other_programs() -> None:
    """OpenMP's threads spin while they wait. That is fastest on idle cores, and several times slower on busy ones.

    The number of threads is left alone, since it decides the order of sums.
    """
    if "torch" in sys.modules or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "LOCAL_RANK"} & os.environ.keys():
        return
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdigit() else min(psutil.cpu_count(logical=False) or 1, usable_cores())
    if threads == 1:
        return
    loads = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    idle = sum(1 - load / 100 for core, load in enumerate(loads) if core in own)
    if idle < threads - 0.5:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        logger.info(
            "Other work leaves about %.0f core(s) for %d threads, so these sleep while they wait.", idle, threads
        )
