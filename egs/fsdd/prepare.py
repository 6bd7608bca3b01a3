"""Writes the Free Spoken Digit Dataset's manifests: prepare.py CORPUS OUT.

Takes 0 to 4 of each digit and speaker are the official test set. Takes 5 to 9 are held out for validation.
"""

import sys
from pathlib import Path

from manifests import fail, write_manifests

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def main(corpus: Path, out: Path) -> None:
    paths = sorted((corpus / "recordings").glob("[0-9]_*_*.wav"))
    if not paths:
        fail(f"there are no recordings in {corpus}. --corpus must be the folder that holds recordings/.")
    splits: dict[str, list[dict[str, str]]] = {"train": [], "valid": [], "test": []}
    for path in paths:
        digit, speaker, take = path.stem.split("_")
        split = "test" if int(take) < 5 else "valid" if int(take) < 10 else "train"
        splits[split].append({"id": path.stem, "audio": str(path), "text": WORDS[int(digit)], "speaker": speaker})
    write_manifests(out, splits)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
