"""Exports a model to its runtimes, and scores each on speech: against the labels, and against our own transcripts.

python benchmarks/runtimes.py MODEL MANIFEST OUT sherpa sherpa:int8 onnx-asr nemo --nemo exp/nemo/bin/python

Each export's own transcribe.py is run. Its transcripts are kept in OUT, and the export is removed. The case
`transformers.js` runs the export for onnx-asr in Node. It cannot detect a language, so both sides are told English.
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
from turns import ASR_TRAIN, PEERS, plain_manifest

from asr_train import api
from asr_train.audio.reading import load
from asr_train.core.utterance import AudioRef
from asr_train.text.normalise import NAMED

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
IN_NODE = "transformers.js"


def texts_of(*command: object) -> list[str]:
    printed = subprocess.check_output([str(each) for each in command], text=True, env=ONE_THREAD)
    return [NAMED["english"](line.partition("\t")[2]) for line in printed.splitlines()]


def our_texts(options: argparse.Namespace, files: list[str], language: str | None = None) -> list[str]:
    """Each clip is taken alone, as in the runtimes. Together they would help to detect each other's language."""
    kept = options.out / f"ours{'-told' * bool(language)}.json"
    if not kept.exists():
        recogniser = api.load(options.model, language=language)
        kept.write_text(json.dumps([NAMED["english"](recogniser.transcribe(file)) for file in files]))
    return json.loads(kept.read_text())


def in_node(project: str, folder: Path, files: list[str], dtype: str) -> list[str]:
    raw = [folder / f"{number}.raw" for number in range(len(files))]
    for file, copy in zip(files, raw, strict=True):
        load(AudioRef(file)).tofile(copy)
    return texts_of("node", PEERS / "transformers_js.mjs", project, folder, dtype, *raw)


def exported(options: argparse.Namespace, case: str, files: list[str]) -> dict[str, object]:
    name, _, int8 = case.partition(":")
    folder = options.out / case.replace(":", "-")
    command = [*ASR_TRAIN, "export", options.model, str(folder), *["--int8"] * bool(int8)]
    command.append(f"--format={name.replace(IN_NODE, 'onnx-asr')}")
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, env=ONE_THREAD, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    result: dict[str, object] = {"seconds": time.monotonic() - started, "peak": usage.ru_maxrss * 1024 / 1e9}
    result["megabytes"] = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
    if name == IN_NODE:
        result["texts"] = in_node(options.node, folder, files, "q8" if int8 else "fp32")
    else:
        python = options.nemo if name == "nemo" else sys.executable
        result["texts"] = texts_of(python, folder / "transcribe.py", *files)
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
    parser.add_argument("--node", help="a folder in which `npm install @huggingface/transformers` has run")
    options = parser.parse_args()
    rows = [json.loads(line) for line in plain_manifest(options.manifest, options.out).read_text().splitlines()]
    rows = rows[:: len(rows) // options.clips][: options.clips]
    files = [row["audio"] for row in rows]
    labels = [NAMED["english"](row["text"]) for row in rows]
    ours = our_texts(options, files)
    print(f"| | WER | Against ours | MB | Export (s) | Its peak memory (GB) |\n{'|---' * 6}|")
    print(f"| asr_train | {100 * jiwer.wer(labels, ours):.1f} | | | | |", flush=True)
    for case in options.cases:
        kept = options.out / f"{case.replace(':', '-')}.json"
        if not kept.exists():
            kept.write_text(json.dumps(exported(options, case, files)))
        found = json.loads(kept.read_text())
        own = our_texts(options, files, "en") if case.startswith(IN_NODE) else ours
        rates = [f"{100 * jiwer.wer(each, found['texts']):.1f}" for each in (labels, own)]
        cells = [*rates, f"{found['megabytes']:.0f}", f"{found['seconds']:.0f}", f"{found['peak']:.1f}"]
        print(f"| `{case}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
