"""The frozen project of a release: tests/fixtures/COMMIT.tar.xz, with the release's own results in COMMIT.json.

A project has the folders data/, hub/ (pretrained models) and exp/ (one run for each case).
"""

import io
import json
import lzma
import tarfile
import zlib
from functools import cache
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(path.stem for path in FIXTURES.glob("*.json"))
NEUTRAL_ROOT = "/frozen-project"  # where the absolute paths in an archive point
TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".log", ".list")


def recorded(release):
    """By case: the command that made the run, its steps, and the release's transcripts and metrics."""
    return json.loads((FIXTURES / f"{release}.json").read_text(encoding="utf-8"))


@cache
def decompressed(release):
    return lzma.decompress((FIXTURES / f"{release}.tar.xz").read_bytes())


def unpack(release, project):
    """Leaves the project as if the release had made it in that folder."""
    with tarfile.open(fileobj=io.BytesIO(decompressed(release))) as archive:
        archive.extractall(project, filter="data")
    relocate(project, NEUTRAL_ROOT, str(project))
    return project


def pack(release, project):
    relocate(project, str(project), NEUTRAL_ROOT)
    with tarfile.open(FIXTURES / f"{release}.tar.xz", "w:xz") as archive:
        for path in sorted(project.iterdir()):
            archive.add(path, path.name, filter=_anonymous)


def relocate(project, old_root, new_root):
    """Replaces the root of the stored absolute paths, and the checksums of the checkpoint files that hold one."""
    changed = set()
    for path in project.rglob("*"):
        if path.suffix in TEXT_SUFFIXES and old_root.encode() in path.read_bytes():
            path.write_bytes(path.read_bytes().replace(old_root.encode(), new_root.encode()))
            changed.add(path)
    for path in project.glob("exp/*/checkpoints/*/meta.json"):
        meta = json.loads(path.read_text())
        for name, description in meta["files"].items():
            if path.parent / name in changed:
                content = (path.parent / name).read_bytes()
                description.update(size=len(content), crc32=zlib.crc32(content))
        path.write_text(json.dumps(meta, indent=2) + "\n")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
