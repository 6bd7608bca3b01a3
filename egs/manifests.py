"""What the recipes' preparation scripts share."""

import json
import sys
from pathlib import Path
from typing import NoReturn


def write_manifests(folder: Path, splits: dict[str, list[dict[str, str]]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        if not rows:
            fail(f"the corpus has no utterances for the {name} set.")
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{name}: {len(rows)} utterances, {len({row['speaker'] for row in rows})} speakers", file=sys.stderr)


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
