"""Disturbs a run with events drawn at random, and compares its end with an undisturbed run's.

python benchmarks/fault_drill.py TRAIN VALID [--events 100] [--seed 0] [KEY=VALUE ...]
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import soundfile
from drill_events import AUDIO, EVENTS, RETRY_SECONDS, STEP_TIMEOUT, VALIDATE_INTERVAL
from drill_job import Job

from asr_train.audio.reading import load
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions

SETTINGS = f"""+exp=tiny optim=adamw data.step_seconds=8 data.num_workers=1 data.retry_seconds={RETRY_SECONDS}
    train.log_interval=1 train.step_timeout_seconds={STEP_TIMEOUT} train.validate_interval={VALIDATE_INTERVAL}
    train.report=false train.tensorboard=false checkpoint.interval=3 checkpoint.metric=loss"""
TIMINGS = ("seconds", "data_wait_seconds", "audio_seconds_per_second", "peak_memory_bytes")


def copy_audio(manifest: str, folder: Path, every: int = 1) -> Path:
    """The drill moves audio about, so it has its own. Returns the copy's manifest."""
    folder.mkdir()
    rows = []
    for number, utterance in enumerate(list(read_utterances(manifest, ReadOptions()))[::every]):
        soundfile.write(folder / f"{number}.wav", load(utterance.audio), 16_000)
        rows.append(json.dumps({"id": utterance.id, "audio": f"{folder}/{number}.wav", "text": utterance.text}) + "\n")
    folder.with_suffix(".jsonl").write_text("".join(rows))
    return folder.with_suffix(".jsonl")


def finished(job: Job) -> Path:
    if job.wait() != 0 or result_of(job.run)["state"] != "finished":
        sys.exit(job.output()[-3000:])
    return job.run


def result_of(run: Path) -> dict[str, object]:
    return json.loads((run / "result.json").read_text())


def outcome(run: Path) -> dict[str, object]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "final/": {path.name: path.read_bytes() for path in (run / "final").iterdir()},
        "log": [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows],
        "skipped.jsonl": (run / "skipped.jsonl").read_text(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    draw, restarts = random.Random(options.seed), 0
    names = draw.sample(sorted(EVENTS) * -(-options.events // len(EVENTS)), options.events)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sources = zip((options.train, options.valid, options.valid), AUDIO, (1, 3, 10), strict=True)
        train, valid, noise = (copy_audio(manifest, folder / name, every) for manifest, name, every in sources)
        settings = [*SETTINGS.split(), f"data.train={train}", f"data.valid={valid}", f"data.cache_dir={folder}/cache"]
        settings += [f"data.augment.noise_dir={noise.with_suffix('')}", "--processes", 2]
        # The run takes frozen weights from one run, and its command names a checkpoint of another.
        source = finished(Job(folder / "source", *settings, "train.max_steps=20"))
        settings += [f"init_from.path={source}", "model.freeze=[encoder.subsampling]"]
        settings += ["checkpoint.excludes=[encoder.subsampling]", "train.early_stopping_patience=10"]
        start = finished(Job(folder / "start", *settings, "train.max_steps=3"))
        settings += [f"resume={start}/checkpoints/step-000000003", f"train.max_steps={25 * options.events}"]
        settings += options.settings
        expected = outcome(undisturbed := finished(Job(folder / "undisturbed", *settings)))
        steps = result_of(undisturbed)["step"]
        stopped_early = "Stopped early" in undisturbed.with_suffix(".txt").read_text()
        print(f"The undisturbed run has {steps} steps. It stopped early: {stopped_early}", flush=True)

        job = Job(folder / "disturbed", *settings)
        for number, name in enumerate(names):
            due = max(job.step() + 1, int(0.9 * steps * number / len(names)))
            job.wait_until(lambda: job.step() >= due)  # noqa: B023
            print(f"{number + 1}: {name}, at step {job.step()}", file=sys.stderr, flush=True)
            if (status := EVENTS[name](job, draw)) is not None:
                state = {0: "stopped", 2: "failed"}.get(status)
                if job.wait() != status or state not in (None, result_of(job.run)["state"]):
                    sys.exit(f"It ended with {job.wait()} and {result_of(job.run)}:\n{job.output()[-3000:]}")
                job, restarts = Job(job.run, *settings), restarts + 1
        if not (source / "final").exists():  # final/ records where its source is, so that goes back first
            job.wait_until(job.step)
            EVENTS["source set aside"](job, draw)
            job.wait()
            job = Job(job.run, *settings)
        finished(job)
        found = outcome(finished(Job(job.run, *settings)))  # the finished run's command changes nothing
    print(f"{len(names)} events and {restarts} restarts: {dict(sorted(Counter(names).items()))}")
    print("; ".join(f"identical {part}: {found[part] == expected[part]}" for part in expected))
    sys.exit(found != expected)


if __name__ == "__main__":
    main()
