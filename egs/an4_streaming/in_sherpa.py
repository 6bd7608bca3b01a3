"""Exports a run in each form, and compares sherpa-onnx's transcripts of the test set with those of stage 3."""

import json
import subprocess
import sys
from pathlib import Path

from asr_train.scoring.error_rates import Pair, totals

# Each export's options, and the file with our own transcripts.
EXPORTS = {
    "offline": (["--chunk-ms", "none"], "test.hyp"),
    "320ms": (["--chunk-ms", "320"], "test_320ms.hyp"),
    "320ms_int8": (["--chunk-ms", "320", "--int8"], "test_320ms.hyp"),
}


def texts(lines: str) -> list[str]:
    return [line.partition("\t")[2] for line in lines.splitlines()]


def main(run: Path) -> None:
    rows = [json.loads(line) for line in (run / "data/test.jsonl").read_text().splitlines()]
    for name, (options, own) in EXPORTS.items():
        if not (folder := run / f"sherpa_{name}").exists():
            subprocess.run(
                ["asr-train", "export", run, folder, "--format", "sherpa", *options], stdout=sys.stderr, check=True
            )
        command = [sys.executable, folder / "transcribe.py", *(row["audio"] for row in rows)]
        theirs, ours = texts(subprocess.check_output(command, text=True)), texts((run / own).read_text())
        same = sum(one == other for one, other in zip(ours, theirs, strict=True))
        wer = totals([Pair(row["id"], row["text"], text) for row, text in zip(rows, theirs, strict=True)])["wer"]
        size = sum(path.stat().st_size for path in folder.glob("*.onnx")) / 1e6
        print(f"{name}: {same} of {len(rows)} transcripts are ours; WER {wer:.2f}; {size:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
