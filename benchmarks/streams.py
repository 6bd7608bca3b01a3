"""The errors, delay and speed of an offline model's stream, beside its errors on the same recordings as files.

python benchmarks/streams.py MODEL DATA/librispeech-3h/test.jsonl
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile
from turns import plain_manifest

from asr_train import api
from asr_train.cli.process import keep_freed_memory


def chapters(manifest: Path, folder: Path, count: int, seconds: float) -> list[dict[str, str]]:
    """The first sentences of some chapters of LibriSpeech, each joined into one recording."""
    rows = defaultdict(list)
    for row in map(json.loads, plain_manifest(manifest, folder).read_text().splitlines()):
        rows[row["id"].rpartition("-")[0]].append(row)
    joined = []
    for name, sentences in list(rows.items())[:count]:
        clips = [soundfile.read(row["audio"])[0] for row in sentences]
        taken = 1 + np.searchsorted(np.cumsum(list(map(len, clips))), seconds * 16_000)
        soundfile.write(folder / f"{name}.wav", np.concatenate(clips[:taken]), 16_000)
        text = " ".join(row["text"] for row in sentences[:taken])
        joined.append({"id": name, "audio": str(folder / f"{name}.wav"), "text": text})
    return joined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--chapters", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=60, help="of each chapter")
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    keep_freed_memory()  # as the commands do
    print("| | WER | Words | Median delay (s) | 95th percentile | Audio s/s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = chapters(options.manifest, Path(scratch), options.chapters, options.seconds)
        shared = {"language": "en", "normaliser": "english", "precision": options.precision}
        for name, settings in (("As files", {}), ("As streams", {"chunk_ms": 1000})):
            result = api.evaluate(options.model, rows, **shared, **settings)
            delays = [f"{each:.2f}" for each in result.get("word_delay", {}).values()] or ["", ""]
            cells = [name, f"{result['wer']:.1f}", result["words"], *delays, result["audio_seconds_per_second"]]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
