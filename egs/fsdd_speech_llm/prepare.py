"""Writes OUT/shuffled.jsonl, in which each transcript has the audio of a random row: prepare.py MANIFEST OUT."""

import json
import random
import sys
from pathlib import Path

from manifests import write_manifests

if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
    others = random.Random(0).sample(rows, len(rows))
    shuffled = [row | {"audio": other["audio"]} for row, other in zip(rows, others, strict=True)]
    write_manifests(Path(sys.argv[2]), {"shuffled": shuffled})
