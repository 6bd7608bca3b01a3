"""Exports a model to its runtimes, and scores each on speech: against the labels, and against our own transcripts.

python benchmarks/runtimes.py MODEL MANIFEST OUT sherpa sherpa:int8 onnx-asr nemo --nemo exp/nemo/bin/python

Each export's own transcribe.py is run. Its transcripts are kept in OUT, and the export is removed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jiwer
from turns import ASR_TRAIN, plain_manifest

from asr_train.text.normalise import NAMED

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def texts_of(*command: object) -> list[str]:
    printed = subprocess.check_output([str(each) for each in command], text=True, env=ONE_THREAD)
    return [NAMED["english"](line.partition("\t")[2]) for line in printed.splitlines()]


def exported(options: argparse.Namespace, case: str, files: list[str]) -> dict[str, object]:
    name, _, int8 = case.partition(":")
    folder = options.out / case.replace(":", "-")
    command = [*ASR_TRAIN, "export", options.model, str(folder), f"--format={name}", *["--int8"] * bool(int8)]
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, env=ONE_THREAD, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    result: dict[str, object] = {"seconds": time.monotonic() - started, "peak": usage.ru_maxrss * 1024 / 1e9}
    result["megabytes"] = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
    result["texts"] = texts_of(options.nemo if name == "nemo" else sys.executable, folder / "transcribe.py", *files)
    shutil.rmtree(folder)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", metavar="FORMAT[:int8]")
    parser.add_argument("--clips", type=int, default=100, help="from all over the manifest")
    parser.add_argument("--nemo", help="the Python of NeMo's environment")
    options = parser.parse_args()
    rows = [json.loads(line) for line in plain_manifest(options.manifest, options.out).read_text().splitlines()]
    rows = rows[:: len(rows) // options.clips][: options.clips]
    files = [row["audio"] for row in rows]
    labels = [NAMED["english"](row["text"]) for row in rows]
    kept = options.out / "ours.json"
    if not kept.exists():
        kept.write_text(json.dumps(texts_of(*ASR_TRAIN, "transcribe", options.model, *files)))
    ours = json.loads(kept.read_text())
    print(f"| | WER | Against ours | MB | Export (s) | Its peak memory (GB) |\n{'|---' * 6}|")
    print(f"| asr_train | {100 * jiwer.wer(labels, ours):.1f} | | | | |", flush=True)
    for case in options.cases:
        kept = options.out / f"{case.replace(':', '-')}.json"
        if not kept.exists():
            kept.write_text(json.dumps(exported(options, case, files)))
        found = json.loads(kept.read_text())
        rates = [f"{100 * jiwer.wer(each, found['texts']):.1f}" for each in (labels, ours)]
        cells = [*rates, f"{found['megabytes']:.0f}", f"{found['seconds']:.0f}", f"{found['peak']:.1f}"]
        print(f"| `{case}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
