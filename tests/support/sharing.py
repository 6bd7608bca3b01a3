"""Lets the workers of one test session share what is slow to make."""

import fcntl
import os
import pickle
import shutil


def made_once(tmp_path_factory, name, make):
    """Returns `make(folder)`, which only the first worker to ask for this name calls. The others wait for it.

    The result must be picklable, and no test may change it or its folder.
    """
    session = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session = session.parent
    folder = session / "shared" / name
    result = session / "shared" / f"{name}.pickle"
    folder.parent.mkdir(exist_ok=True)
    with (session / "shared" / f"{name}.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # which, unlike flock's, a forked process does not keep
        if not result.exists():
            shutil.rmtree(folder, ignore_errors=True)  # of an attempt that failed
            folder.mkdir()
            result.write_bytes(pickle.dumps(make(folder)))
        return pickle.loads(result.read_bytes())
