"""Times each command through the shell and through Python, on a small and a large input, beside its fastest peers.

python benchmarks/commands.py DATA OUT --sizes small large --only transcribe evaluate

DATA holds librispeech-3h/ and general/. Each figure is of a whole process, with its start.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from turns import ASR_TRAIN, PEERS, plain_manifest

WHISPER = "openai/whisper-tiny"
NEW = "new"  # an output, in the empty folder in which each process starts
Command = list[object]


class Case(NamedTuple):
    feature: str
    input: str
    size: str
    commands: dict[str, Command]  # "Shell" comes first
    standard_input: Path = Path(os.devnull)
    status: int = 0


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the largest process's peak resident size


class Inputs:
    """Makes the inputs in a folder, unless they are there."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.folder = folder
        self.sentences = plain_manifest(data / "librispeech-3h/train.jsonl", folder)
        self.common_voice = plain_manifest(data / "general/en-test.jsonl", folder)

    def first(self, manifest: Path, count: int) -> Path:
        path = self.folder / f"{manifest.stem}-{count}.jsonl"
        path.write_text("".join(manifest.read_text().splitlines(keepends=True)[:count]))
        return path

    def recording(self, minutes: int) -> Path:
        """The manifest of one recording of joined sentences. Its transcript and its raw samples lie beside it."""
        audio = self.folder / f"{minutes}-minutes/talk.flac"
        manifest = audio.parent.with_suffix(".jsonl")
        if manifest.exists():
            return manifest
        rows = [json.loads(line) for line in self.sentences.read_text().splitlines()]
        count = int(np.cumsum([row["duration"] for row in rows]).searchsorted(60 * minutes)) + 1
        samples = np.concatenate([soundfile.read(row["audio"], dtype="int16")[0] for row in rows[:count]])
        text = " ".join(row["text"] for row in rows[:count])
        audio.parent.mkdir(exist_ok=True)
        soundfile.write(audio, samples, 16_000)
        audio.with_suffix(".txt").write_text(text)
        manifest.with_suffix(".raw").write_bytes(samples.tobytes())
        manifest.write_text(json.dumps({"audio": str(audio), "text": text}) + "\n")
        return manifest

    def converted_whisper(self) -> Path:
        folder = self.folder / "ct2"
        if not folder.exists():
            subprocess.run([*ASR_TRAIN, "export", WHISPER, folder, "--format=ct2"], check=True, stdout=sys.stderr)
        return folder

    def streaming_model(self) -> Path:
        """It has had one step, which is enough to time it."""
        folder = self.folder / "streaming"
        if not (folder / "final").exists():
            data = f"data.train={self.first(self.sentences, 16)}"
            settings = [data, "model.streaming=true", "train.max_steps=1", f"output_dir={folder}"]
            subprocess.run([*ASR_TRAIN, "train", *settings], check=True, stdout=sys.stderr)
        return folder


def both_ways(function: str, flags: list[object], *arguments: Any, **keywords: Any) -> dict[str, Command]:
    """A command with these flags, and the call of Python that does the same."""
    given = json.dumps([arguments, keywords], default=str)
    code = f"import json; from asr_train import api; a, k = json.loads({given!r}); api.{function}(*a, **k)"
    return {"Shell": [*ASR_TRAIN, function, *flags], "Python": [sys.executable, "-c", code]}


def in_english(function: str, *arguments: object) -> dict[str, Command]:
    return both_ways(function, [WHISPER, *arguments, "--language=en"], WHISPER, *arguments, language="en")


def faster_whisper(inputs: Inputs, manifest: Path, *flags: str) -> Command:
    return [sys.executable, PEERS / "faster_whisper_files.py", inputs.converted_whisper(), manifest, *flags]


def starting(inputs: Inputs) -> Iterator[Case]:
    yield Case("start", "`--help`", "small", {"Shell": [*ASR_TRAIN, "--help"]})
    yield Case("start", "A mistake in the config", "small", {"Shell": [*ASR_TRAIN, "train", "optim.lrr=1"]}, status=2)
    for size, manifest in (("small", inputs.first(inputs.sentences, 16)), ("large", inputs.sentences)):
        clips = len(manifest.read_text().splitlines())
        yield Case("check", f"{clips} clips", size, both_ways("check", [manifest], manifest))


def fine_tuning(inputs: Inputs) -> Iterator[Case]:
    """Ours prepares its labels and validates. The peer does neither."""
    valid = inputs.first(inputs.common_voice, 20)
    for size, clips in (("small", 16), ("large", 160)):
        manifest = inputs.first(inputs.sentences, clips)
        settings = ["model=whisper", "model.language=en", f"data.train={manifest}", f"data.valid={valid}"]
        settings += ["train.max_epoch=2", f"output_dir={NEW}"]
        peer = [sys.executable, PEERS / "seq2seq_whisper.py", f"--train={manifest}", f"--out={NEW}", "--save"]
        peer += [f"--model={WHISPER}", "--device=cpu", "--clips=4", "--epochs=2"]
        commands = both_ways("train", [*settings], *settings) | {"Seq2SeqTrainer": peer}
        yield Case("train", f"Two epochs of {clips} sentences", size, commands)


def on_clips(inputs: Inputs) -> Iterator[Case]:
    for size, count, name in (("small", 1, "One clip"), ("large", 60, "60 clips")):
        clips = inputs.first(inputs.common_voice, count)
        peer = faster_whisper(inputs, clips)
        yield Case("transcribe", name, size, in_english("transcribe", clips) | {"faster-whisper": peer})
    for size, count in (("small", 10), ("large", 176)):
        clips = inputs.first(inputs.common_voice, count)
        name = f"{count} clips"
        peer = faster_whisper(inputs, clips, "--score")
        yield Case("evaluate", name, size, in_english("evaluate", clips) | {"faster-whisper and jiwer": peer})
        yield Case("audit", name, size, in_english("audit", clips))
        models = [WHISPER, "openai/whisper-base"]
        commands = both_ways("compare", [*models, "--on", clips], models, on=clips)
        yield Case("compare", f"Two models on {name}", size, commands)


def on_recordings(inputs: Inputs) -> Iterator[Case]:
    for size, minutes in (("small", 4), ("large", 60)):
        manifest = inputs.recording(minutes)
        name = f"A recording of {minutes} minutes"
        peers = {"faster-whisper": faster_whisper(inputs, manifest)}
        peers["faster-whisper in batches"] = faster_whisper(inputs, manifest, "--batched")
        yield Case("transcribe", name, size, in_english("transcribe", manifest) | peers)
        yield Case("align", name, size, in_english("align", manifest.with_suffix(""), f"{NEW}.jsonl"))
        live = [*ASR_TRAIN, "transcribe", inputs.streaming_model(), "-"]
        yield Case("stream", name, size, {"Shell": live}, manifest.with_suffix(".raw"))


def exporting(inputs: Inputs) -> Iterator[Case]:
    for size, model in (("small", WHISPER), ("large", "openai/whisper-small")):
        commands = both_ways("export", [model, NEW, "--format=ct2"], model, NEW, "ct2")
        converter = Path(sys.executable).with_name("ct2-transformers-converter")
        commands["CTranslate2's converter"] = [converter, "--model", model, "--output_dir", NEW]
        yield Case("export", model.partition("/")[2], size, commands)


def cost_of(command: Command, case: Case, threads: int) -> Cost:
    """Runs it in an empty folder, with an empty cache of indexes and transcripts."""
    words = [str(each) for each in command]
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as output,
        case.standard_input.open() as given,
    ):
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "ASR_TRAIN_CACHE": f"{folder}/cache"}
        started = time.monotonic()
        process = subprocess.Popen(words, cwd=folder, env=environment, stdin=given, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        if os.waitstatus_to_exitcode(status) != case.status:
            output.seek(0)
            raise SystemExit(f"{' '.join(words)} failed:\n{output.read()[-3000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def print_rows(case: Case, rounds: int, threads: int) -> None:
    """The commands run in turns. Each figure is the median of the rounds."""
    costs = [{way: cost_of(command, case, threads) for way, command in case.commands.items()} for _ in range(rounds)]
    for way in case.commands:
        seconds, cpu_seconds, gigabytes = map(statistics.median, zip(*(each[way] for each in costs), strict=True))
        ratio = statistics.median(each[way].seconds / each["Shell"].seconds for each in costs)
        figures = f"{seconds:.1f} | {cpu_seconds:.1f} | {gigabytes:.2f} | {ratio:.2f}"
        print(f"| `{case.feature}` | {case.input} | {way} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="where the inputs are made")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--only", nargs="+", metavar="FEATURE", help="as in the table's first column")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    inputs = Inputs(options.data, options.out.absolute())
    cases = [case for group in (starting, on_clips, on_recordings, exporting, fine_tuning) for case in group(inputs)]
    features = sorted({case.feature for case in cases})
    if not set(options.only or ()) <= set(features):
        parser.error(f"--only takes {', '.join(features)}")
    print("| Feature | Input | Through | Seconds | CPU seconds | Peak memory (GB) | Time, against the shell's |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        if case.size in options.sizes and case.feature in (options.only or features):
            print_rows(case, options.rounds, options.threads)


if __name__ == "__main__":
    main()
