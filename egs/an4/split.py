"""Divides AN4's training speakers: split.py FOLDER N. Every Nth goes to first.jsonl, the others to rest.jsonl.

mixed.jsonl holds both, with the transcripts of the first alone.
"""

import json
import sys
from pathlib import Path

from manifests import write_manifests


def main(folder: Path, every: int) -> None:
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    chosen = sorted({row["speaker"] for row in rows})[::every]
    first, rest = ([row for row in rows if (row["speaker"] in chosen) == is_first] for is_first in (True, False))
    audio = [{key: value for key, value in row.items() if key != "text"} for row in rest]
    write_manifests(folder, {"first": first, "rest": rest, "mixed": first + audio})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
