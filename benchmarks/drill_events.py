"""What the fault drill does to a job. An event returns the status that the job must end with, unless it goes on."""

import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from drill_job import Command, Job

from asr_train.core.signals import STOP_SIGNALS
from asr_train.storage.run_files import saved_steps

STEP_TIMEOUT, RETRY_SECONDS, VALIDATE_INTERVAL = 10, 4, 20
AUDIO = ("train", "valid", "noise")  # folders beside the run's, as are the manifests and the source
KILLED, STOPPED, REFUSED = -signal.SIGKILL, 0, 2

Event = Callable[[Job, Random], int | None]
EVENTS: dict[str, Event] = {}


def event(function: Event) -> Event:
    EVENTS[function.__name__.replace("_", " ")] = function
    return function


@event
def kill(job: Job, draw: Random) -> int:
    time.sleep(draw.uniform(0, 0.2))
    job.signal_all(signal.SIGKILL)
    return KILLED


@event
def kill_in_a_save(job: Job, draw: Random) -> int:
    job.wait_until(lambda: any(path.suffix != ".removed" for path in job.run.glob("checkpoints/.step-*")), 0.001)
    job.signal_all(signal.SIGKILL)
    return KILLED


@event
def kill_of_one_rank(job: Job, draw: Random) -> int:
    draw.choice(job.ranks()).kill()
    return 128 + signal.SIGKILL


@event
def kill_of_the_launcher(job: Job, draw: Random) -> int:
    job.process.kill()
    return KILLED


@event
def kill_of_a_loader_worker(job: Job, draw: Random) -> None:
    draw.choice(job.ranks()).children()[0].kill()


@event
def signal_to_the_launcher(job: Job, draw: Random) -> int:
    job.ranks()[0].parent().send_signal(draw.choice(STOP_SIGNALS))
    return STOPPED


@event
def signal_to_all_in_a_validation(job: Job, draw: Random) -> int:
    job.wait_until(lambda: job.step() % VALIDATE_INTERVAL == 0, 0.005)
    job.signal_all(draw.choice(STOP_SIGNALS))
    return STOPPED


@event
def closed_pipe(job: Job, draw: Random) -> int:
    job.reader.kill()
    return STOPPED


@event
def suspension(job: Job, draw: Random) -> None:
    job.signal_all(signal.SIGSTOP)
    time.sleep(STEP_TIMEOUT + 1)
    job.signal_all(signal.SIGCONT)


@event
def short_outage(job: Job, draw: Random) -> None:
    waits = job.output().count("Waiting for up to")
    with _away(job.run.parent / draw.choice(AUDIO)):
        job.wait_until(lambda: job.output().count("Waiting for up to") > waits)
        time.sleep(draw.uniform(0, 1))


@event
def long_outage(job: Job, draw: Random) -> int:
    with _away(job.run.parent / draw.choice(AUDIO)):
        job.wait()
    return REFUSED


@event
def full_disk(job: Job, draw: Random) -> int:
    draw.choice(job.ranks()).rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return REFUSED


@event
def error_outside_the_step(job: Job, draw: Random) -> int:
    """The next validation cannot write its diagnosis."""
    (obstacle := job.run / "diagnosis.json").unlink(missing_ok=True)
    obstacle.mkdir()
    job.wait()
    obstacle.rmdir()
    return REFUSED


@event
def power_cut(job: Job, draw: Random) -> int:
    """It leaves NUL bytes in the log, and spoils the newest checkpoint."""
    job.wait_until(lambda: len(saved_steps(job.run)) > 1)
    job.signal_all(signal.SIGKILL)
    job.wait()
    with (job.run / "metrics.jsonl").open("ab") as log:
        log.write(bytes(300) + b"\n")
    weights = draw.choice(sorted(job.run.glob(f"checkpoints/step-{saved_steps(job.run)[-1]:09d}/*/*.safetensors")))
    weights.write_bytes(weights.read_bytes()[:-1000] + b"?" * 1000)
    return KILLED


@event
def source_set_aside(job: Job, draw: Random) -> int:
    job.signal_all(signal.SIGTERM)
    (source,) = job.run.parent.glob("source/final*")
    source.rename(source.with_name("final.earlier" if source.name == "final" else "final"))
    return STOPPED


@event
def other_commands(job: Job, draw: Random) -> None:
    """A manifest is shortened and checked, and outputs are aimed at the run."""
    manifest, log = job.run.parent / draw.choice(["train.jsonl", "valid.jsonl"]), job.run.with_name("others.txt")
    whole = manifest.read_text()
    manifest.write_text("".join(whole.splitlines(keepends=True)[:3]))
    statuses = [Command(log, "check", manifest, "--quick").wait()]
    manifest.write_text(whole)
    statuses.append(Command(log, "resume", job.run).wait())
    statuses.append(Command(log, "ngram", manifest, job.run / "metrics.jsonl").wait())
    if statuses != [0, 2, 2]:
        raise SystemExit(f"The other commands ended with {statuses}:\n{log.read_text()[-3000:]}")


@contextmanager
def _away(folder: Path) -> Iterator[None]:
    moved = folder.rename(folder.with_suffix(".away"))
    yield
    moved.rename(folder)
