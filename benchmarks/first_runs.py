"""What a new user gets with default settings, whether its verdict is true, and how well a dry run foresees it.

python benchmarks/first_runs.py DATA OUT [NAME ...]
"""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path
from typing import Any

from turns import ASR_TRAIN

WHISPER = "openai/whisper-tiny"
RUNS = {
    "librispeech": "data.train={}/librispeech data.valid_share=0.05 train.max_steps=423",
    "de": "model=whisper data.train={}/commonvoice/de/validated.tsv data.valid_share=0.1",
    "fa": "model=whisper data.train={}/commonvoice/fa/validated.tsv data.valid_share=0.1",
    "zh-CN": "model=whisper data.train={0}/commonvoice/zh-CN/train.tsv data.valid={0}/commonvoice/zh-CN/dev.tsv",
}
UNITS = {"s": 1, "min": 60, "MB": 1e6, "GB": 1e9}


def asr_train(*arguments: object) -> str:
    return subprocess.run([*ASR_TRAIN, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def foreseen(printed: str, label: str) -> float:
    found = re.search(rf"{label}: about ([\d.]+) (\w+)", printed)
    assert found, printed
    return float(found[1]) * UNITS[found[2]]


def confirm(run: Path, valid: Path, result: dict[str, Any]) -> None:
    """Scores the start and final/ anew, with the commands that a user would take."""
    files = [run.with_name(f"{run.name}-{when}.txt") for when in ("start", "final")]
    language = json.loads((run / "final/model.json").read_text())["state"].get("language")
    spoken = ["--language", language] if language else []  # or the published model would guess it
    for model, file in zip((WHISPER, run), files, strict=True):
        asr_train("evaluate", model, valid, *spoken, "--hypotheses", file)
    again = json.loads(asr_train("score", valid, *files, "--json"))
    for rate in ("plain_mer", "plain_cer"):
        own = result["start"][rate], result["final"][rate], result["comparison"][rate]["p_value"]
        theirs = again[rate], again["second"][rate], again["comparison"][rate]["p_value"]
        for who, (start, final, p_value) in (("the run", own), ("evaluate and score", theirs)):
            print(f"  {rate} by {who}: {start:.2f} to {final:.2f}, p = {p_value:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with librispeech/ and commonvoice/")
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    options = parser.parse_args()
    for name in options.names:
        run, settings = options.out / name, [each.format(options.data) for each in RUNS[name].split()]
        printed = asr_train("train", *settings, f"output_dir={run}", "--dry-run")
        started = time.monotonic()
        asr_train("train", *settings, f"output_dir={run}")
        seconds, size = time.monotonic() - started, sum(file.stat().st_size for file in run.rglob("*"))
        result = json.loads((run / "result.json").read_text())
        print(f"{name}: {result['step']} steps; final/ is the {result['chosen_as']}; {result.get('summary', '')}")
        print(f"  Time: {seconds:.0f} s, and {foreseen(printed, 'Time'):.0f} s by the dry run")
        print(f"  Disk: {size / 1e6:.0f} MB, and {foreseen(printed, 'Disk') / 1e6:.0f} MB by the dry run")
        for candidate, row in result["candidates"].items():
            print(f"  {candidate}: plain CER {row['plain_cer']:.2f}, loss {row['loss']:.3f}", flush=True)
        if "start" in result:
            given = [Path(each.partition("=")[2]) for each in settings if each.startswith("data.valid=")]
            confirm(run, given[0] if given else run / "measured/valid-1.jsonl", result)


if __name__ == "__main__":
    main()
