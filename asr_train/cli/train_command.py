"""The `train` command: config, launch, and how a failure is shown."""

import errno
import logging
import os
import sys
import time
from argparse import Namespace

from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from asr_train.cli.compose import as_yaml, compose_config
from asr_train.cli.train import train
from asr_train.config import check_run
from asr_train.core.errors import UserError
from asr_train.engine.launch import relaunch
from asr_train.training.watchdog import PeerFailed

logger = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    config = compose_config(options.overrides, options.config_dir)
    if options.cfg:
        print(as_yaml(config), end="")
        return
    if "processes" in options:
        check_run(config)  # once, and with our exit status rather than the launcher's
        folder = ["--config-dir", options.config_dir] if options.config_dir else []
        relaunch(
            "asr_train", [*folder, *options.overrides], options.processes or (1 if config.device == "cpu" else None)
        )
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    try:
        train(config)
    except PeerFailed as error:
        logger.error("Stopping after a failure. %s", error)
        time.sleep(2)  # the launcher takes the first rank to end for the cause
        _leave(1)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = UserError(f"Cannot write to {config.output_dir}: {error.strerror}. Free some space, then resume.")
        if isinstance(error, UserError):
            if not several:
                raise error from None
            logger.error("%s", error)
        else:
            logger.exception("Training failed.")
        if several:
            get_error_handler().record_exception(error)  # the launcher prints it as the root cause
        _leave(2 if isinstance(error, UserError) else 1)


def _leave(status: int) -> None:
    """All files are closed by now. A normal exit could wait for ever on a process group that has lost a rank."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)
