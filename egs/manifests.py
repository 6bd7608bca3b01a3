"""What the recipes' preparation scripts share."""

import json
import sys
from pathlib import Path
from typing import NoReturn

from asr_train.core.errors import UserError
from asr_train.storage.outputs import Kind, Outputs

MANIFEST = Kind("a manifest", rb'\{"id": [^\n]*"speaker": ')


def write_manifests(folder: Path, splits: dict[str, list[dict[str, str]]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        outputs = {name: Outputs().file(str(folder / f"{name}.jsonl"), MANIFEST) for name in splits}
        for name, rows in splits.items():
            if not rows:
                fail(f"the corpus has no utterances for the {name} set.")
            outputs[name].write(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            print(f"{name}: {len(rows)} utterances, {len({row['speaker'] for row in rows})} speakers", file=sys.stderr)
    except UserError as error:
        fail(str(error))


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
