"""The time and memory of `adapt` on a large text, whose words are drawn at random from a manifest's transcripts.

python benchmarks/large_text.py MODEL MANIFEST --megabytes 100

Real text repeats its phrases, so it has fewer n-grams to count than this.
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from turns import ASR_TRAIN


def write_text(path: Path, words: list[str], size: float) -> None:
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            size -= file.write(" ".join(draw.choices(words, k=draw.randint(5, 30))).capitalize() + ".\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--megabytes", type=float, default=100)
    options = parser.parse_args()
    words = [word for line in options.manifest.read_text().splitlines() for word in json.loads(line)["text"].split()]
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        out = Path(scratch, "adapted")
        write_text(text, words, options.megabytes * 1e6)
        started = time.monotonic()
        subprocess.run([*ASR_TRAIN, "adapt", options.model, out, "--text", text], check=True)
        seconds = time.monotonic() - started
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        stored = (out / "lm.ngrams").stat().st_size / 1e6
    print(f"{seconds:.0f} s, at most {memory:.1f} GB, and a language model of {stored:.0f} MB")


if __name__ == "__main__":
    main()
