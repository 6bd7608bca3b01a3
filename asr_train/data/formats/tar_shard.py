"""A tar shard as WeNet, WebDataset or `asr-train pack` writes it. It is read in place and never extracted."""

import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import text_files
from asr_train.data.formats.remote_path import as_remote, local_copy
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source
from asr_train.storage import tar_members


def recognises(source: Source) -> bool:
    if not source.path.is_file():
        return False
    with source.path.open("rb") as file:
        return file.read(262)[257:] == b"ustar" or source.path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def read(source: Source) -> Iterator[Utterance]:
    with _as_tar(source.path), local_copy(source.path) as path, tarfile.open(path, "r:") as tar:
        members = [member for member in tar if member.isfile()]
        first_seen = {member.name.rpartition(".")[0]: member.offset for member in reversed(members)}
        members.sort(key=lambda member: first_seen[member.name.rpartition(".")[0]])
        for key, group in groupby(members, lambda member: member.name.rpartition(".")[0]):
            yield _utterance(source, tar, key.removeprefix("./"), list(group))


def members_of(path: Path) -> Callable[[str], AudioRef | None]:
    """Finds clips by name, for the formats that keep their text elsewhere. A remote file is not opened for that."""
    if as_remote(path):
        whole = AudioRef(str(path), offset=0, size=path.stat().st_size)
        return lambda name: whole._replace(member=name)
    with _as_tar(path), path.open("rb") as file:
        members = tar_members.table(file)

    def find(name: str) -> AudioRef | None:
        span = tar_members.find(members, name)
        return span and AudioRef(str(path), offset=span[0], size=span[1])

    return find


@contextmanager
def _as_tar(path: Path) -> Iterator[None]:
    try:
        yield
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is damaged, or is not an uncompressed tar file ({error}). "
            "Shards are read by seeking, so decompress it if it is compressed."
        ) from error


def _utterance(source: Source, tar: tarfile.TarFile, key: str, members: list[tarfile.TarInfo]) -> Utterance:
    where = f"member '{key}'"
    parts = {"." + member.name.rpartition(".")[2].lower(): member for member in members}
    clips = [member for suffix, member in parts.items() if suffix in source.options.audio_suffixes]
    if len(clips) != 1 or len(parts) < len(members):
        found = ", ".join(member.name for member in members)
        raise text_files.line_error(source.path, where, f"expected one audio file and one .txt, but found {found}")

    def text_of(suffix: str) -> str | None:
        if suffix not in parts or (file := tar.extractfile(parts[suffix])) is None:
            return None
        if parts[suffix].size > text_files.MAX_LINE_CHARACTERS:
            raise text_files.line_error(source.path, where, f"its {suffix} is over 1 MiB")
        try:
            return file.read().decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise text_files.line_error(source.path, where, f"its {suffix} is not UTF-8 text") from error

    extra = text_files.Record(text_files.parse_json(text_of(".json") or "{}", source.path, 1), source.path, where)
    labels: dict[str, Any] = {name: extra.label(name) for name in ("speaker", "language", "prompt", "task")}
    text = text_of(".txt")
    utterance = Utterance(
        extra.label("id") or key,
        AudioRef(str(source.path), offset=clips[0].offset_data, size=clips[0].size),
        extra.text("text") if text is None and source.options.version > 1 else text,
        **labels,
        **extra.annotations(),
    )
    return completed(source, extra, utterance, own_times=("start", "end"))  # they say where the clip was cut from
