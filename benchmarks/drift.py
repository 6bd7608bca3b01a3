"""Whether a run's time and memory for a step stay flat: python benchmarks/drift.py RUN"""

import json
import statistics
import sys
from pathlib import Path

PARTS = 5


def main(run: Path) -> None:
    rows = [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if row["split"] == "train"]
    print("| Up to step | Audio s/s, median | Peak memory (GB) |\n|---|---|---|")
    for number in range(PARTS):
        part = rows[number * len(rows) // PARTS : (number + 1) * len(rows) // PARTS]
        speed = statistics.median(row["audio_seconds_per_second"] for row in part)
        print(f"| {part[-1]['step']} | {speed:.0f} | {part[-1]['peak_memory_bytes'] / 1e9:.3f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
