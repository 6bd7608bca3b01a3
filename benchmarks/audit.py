"""Corrupts a twentieth of a corpus's labels, and measures how many of those `asr-train audit` ranks in its top tenth.

python benchmarks/audit.py MODEL DATA FOREIGN

FOREIGN is a corpus in another language. The model hears each clip once, and the labels are then corrupted in several
draws and scored as `audit` scores them.
"""

import argparse
import json
import random
import subprocess
from collections import Counter
from itertools import cycle
from pathlib import Path

from long_recordings import read_clips
from turns import ASR_TRAIN

from asr_train.text.scripts import join, words_of
from asr_train.tools.audit import mismatch, usual_limit

DRAWS = 20
KINDS = ("swapped", "cut short", "another language")


def corrupted(kind: str, text: str, others: list[str], foreign: list[str], chance: random.Random) -> str:
    if kind == "cut short":  # by a quarter to three quarters
        words = words_of(text)
        return join(words[: int(len(words) * chance.uniform(0.25, 0.75))])
    return chance.choice([each for each in others if each != text] if kind == "swapped" else foreign)


def measure(texts: list[str], heard: list[str], foreign: list[str]) -> dict[str, float]:
    found: Counter[str] = Counter()
    wanted: Counter[str] = Counter()
    for seed in range(DRAWS):
        chance, labels = random.Random(seed), list(texts)
        kinds = dict(zip(chance.sample(range(len(texts)), round(len(texts) / 20)), cycle(KINDS), strict=False))
        for row, kind in kinds.items():
            labels[row] = corrupted(kind, texts[row], texts, foreign, chance)
        scores = list(map(mismatch, labels, heard))
        top, limit = sorted(range(len(texts)), key=lambda row: -scores[row])[: len(texts) // 10], usual_limit(scores)
        for row, score in enumerate(scores):
            outcomes = {"right labels that --clean drops": score > limit}
            if row in kinds:
                outcomes = {"in the top tenth": row in top, kinds[row]: row in top, "that --clean drops": score > limit}
            wanted.update(list(outcomes))
            found.update(name for name, happened in outcomes.items() if happened)
    return {name: round(100 * found[name] / count, 1) for name, count in sorted(wanted.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "foreign"):
        parser.add_argument(name)
    options = parser.parse_args()
    command = [*ASR_TRAIN, "audit", options.model, options.data]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = sorted(map(json.loads, printed.splitlines()), key=lambda row: row["id"])
    foreign = [str(clip.text) for clip in read_clips(Path(options.foreign))]
    print(
        len(rows), "clips:", json.dumps(measure([row["text"] for row in rows], [row["heard"] for row in rows], foreign))
    )


if __name__ == "__main__":
    main()
