"""Writes AN4's manifests: prepare.py CORPUS OUT. Every tenth training speaker is held out for validation."""

import re
import sys
from pathlib import Path

from manifests import fail, write_manifests


def read_split(corpus: Path, split: str) -> list[dict[str, str]]:
    transcription = corpus / "etc" / f"an4_{split}.transcription"
    if not transcription.exists():
        fail(f"{transcription} is missing. --corpus must be the folder that holds AN4's etc/ and wav/.")
    lines = re.findall(r"^(.*)\((\S+)\)\s*$", transcription.read_text(), re.MULTILINE)
    texts = {key: " ".join(re.sub(r"</?s>", "", text).split()) for text, key in lines}
    rows = []
    for name in (corpus / "etc" / f"an4_{split}.fileids").read_text().split():
        stem = corpus / "wav" / name
        audio = next(
            (path for suffix in (".flac", ".wav", ".sph") if (path := stem.with_suffix(suffix)).exists()), None
        )
        if audio is None:
            fail(f"there is no .flac, .wav or .sph file for {stem}.")
        rows.append({"id": stem.name, "audio": str(audio), "text": texts[stem.name], "speaker": stem.parent.name})
    return rows


def main(corpus: Path, out: Path) -> None:
    rows = read_split(corpus, "train")
    held_out = sorted({row["speaker"] for row in rows})[5::10]
    train, valid = ([row for row in rows if (row["speaker"] in held_out) == held] for held in (False, True))
    write_manifests(out, {"train": train, "valid": valid, "test": read_split(corpus, "test")})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
