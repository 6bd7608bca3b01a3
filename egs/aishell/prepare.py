"""Writes AISHELL-1's manifests: prepare.py CORPUS OUT.

The download holds an archive for each speaker in wav/. Unless those are already unpacked, they are unpacked into OUT.
"""

import sys
import tarfile
from pathlib import Path

from manifests import fail, write_manifests

from asr_train.storage.outputs import Kind, OutputFile


def main(corpus: Path, out: Path) -> None:
    transcript, audio = corpus / "transcript" / "aishell_transcript_v0.8.txt", corpus / "wav"
    if not transcript.exists():
        fail(f"{transcript} is missing. --corpus must be the folder data_aishell.")
    if not (audio / "train").is_dir():
        archives, audio = sorted(audio.glob("*.tar.gz")), out / "wav"
        for archive in archives:
            with tarfile.open(archive) as tar:
                tar.extractall(audio, filter="data")
    lines = (line.split() for line in transcript.read_text(encoding="utf-8-sig").splitlines())
    texts = {words[0]: "".join(words[1:]) for words in lines if words}
    files = {split: sorted((audio / split).glob("*/*.wav")) for split in ("train", "dev", "test")}
    if untold := [path.stem for paths in files.values() for path in paths if path.stem not in texts]:
        out.mkdir(parents=True, exist_ok=True)
        OutputFile(out / "untranscribed.txt", Kind("a list of IDs", b"")).write(f"{key}\n" for key in untold)
        print(f"{len(untold)} recordings have no transcript; {out}/untranscribed.txt names them", file=sys.stderr)

    def row(path: Path) -> dict[str, str]:
        return {"id": path.stem, "audio": str(path), "text": texts[path.stem], "speaker": path.parent.name}

    write_manifests(out, {split: [row(path) for path in paths if path.stem in texts] for split, paths in files.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
