"""Splits a small Common Voice language that has no official splits yet: prepare.py CORPUS OUT.

The speakers with the fewest clips make the test set, up to a sixth of all clips. Every tenth other clip validates.
"""

import sys
from collections import Counter
from itertools import accumulate
from pathlib import Path

from manifests import fail, write_manifests

from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions


def main(corpus: Path, out: Path) -> None:
    if not (corpus / "validated.tsv").is_file():
        fail(f"there is no validated.tsv in {corpus}. --corpus must be the folder of one language.")
    tables = (path for name in ("validated", "other") if (path := corpus / f"{name}.tsv").is_file())
    utterances = [each for table in tables for each in read_utterances(str(table), ReadOptions())]
    speakers, clips = zip(*Counter(each.speaker for each in utterances).most_common()[::-1], strict=True)
    tested = {
        speaker for speaker, total in zip(speakers, accumulate(clips), strict=True) if total <= len(utterances) / 6
    }
    splits: dict[str, list[dict[str, str]]] = {"train": [], "valid": [], "test": []}
    for number, each in enumerate(utterances):
        split = "test" if each.speaker in tested else "train" if number % 10 else "valid"
        splits[split].append(
            {"id": each.id, "audio": each.audio.path, "text": each.text or "", "speaker": each.speaker or ""}
        )
    write_manifests(out, splits)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
