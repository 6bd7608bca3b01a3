"""Tar shards, which are read in place and never extracted.

Those of WeNet, WebDataset and `asr-train pack` hold their own text. NeMo's audio_N.tar have it in one manifest, or in
one for each shard.
"""

import re
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import text_files
from asr_train.data.formats.audio_paths import ROOT_SETTING
from asr_train.data.formats.layouts import NEMO_ROWS
from asr_train.data.formats.roles import Layout
from asr_train.data.formats.rows import RowReader, flattened, rows_in
from asr_train.data.formats.source import DataSource, Format
from asr_train.data.formats.splits import require_no_gap
from asr_train.storage.paths import DataPath, MemberFinder, local_copy, reading_tar, tar_member_finder

_FIELDS = Layout({"id": ("id",), "audio": (), "text": ("text",)}, is_cut=True)  # those in KEY.json
_NEMO_MANIFEST = "tarred_audio_manifest.json"
_NEMO_SHARDED_FOLDER = "sharded_manifests"
_NEMO_TAR = re.compile(r"audio_(\d+)\.tar")
_NEMO_SHARDED_MANIFEST = re.compile(r"manifest_(\d+)\.jsonl?")


def _is_tar(source: DataSource) -> bool:
    if not source.path.is_file():
        return False
    with source.path.open("rb") as file:
        return file.read(262)[257:] == b"ustar" or source.path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def _read_tar(source: DataSource) -> Iterator[Utterance]:
    with reading_tar(source.path), local_copy(source.path) as path, tarfile.open(path, "r:") as tar:
        reader = RowReader(source, _FIELDS)
        by_key = defaultdict(list)
        for member in tar:
            if member.isfile():
                by_key[member.name.rpartition(".")[0]].append(member)
        for key, members in by_key.items():
            yield _utterance(reader, tar, key.removeprefix("./"), members)


def _utterance(reader: RowReader, tar: tarfile.TarFile, key: str, members: list[tarfile.TarInfo]) -> Utterance:
    source = reader.source
    where = f"member '{key}'"
    parts = {"." + member.name.rpartition(".")[2].lower(): member for member in members}
    clips = [member for suffix, member in parts.items() if suffix in AUDIO_SUFFIXES]
    if len(clips) != 1 or len(parts) < len(members):
        found = ", ".join(member.name for member in members)
        raise text_files.line_error(source.path, where, f"expected one audio file and one .txt, but found {found}")

    def text_of(suffix: str) -> str | None:
        if suffix not in parts:
            return None
        if parts[suffix].size > text_files.MAX_LINE_CHARACTERS:
            raise text_files.line_error(source.path, where, f"its {suffix} is over 1 MiB")
        file = tar.extractfile(parts[suffix])
        assert file  # as it is a regular file
        data = file.read()
        return data.decode(text_files.encoding_of(data, source.path), "replace").removeprefix("\ufeff").strip()

    fields = text_files.parse_json(text_of(".json") or "{}", source.path, 1)
    record = text_files.Record(fields, source.path, where)
    text = text_of(".txt")
    if text is not None:
        record.values["text"] = text
    audio = AudioRef(str(source.path), offset=clips[0].offset_data, size=clips[0].size)
    return reader.utterance(flattened(record), audio, key)


def _is_nemo_tarred(source: DataSource) -> bool:
    if source.path.is_dir():
        return any(_manifests(source, folder) for folder in _buckets(source.path))
    if _NEMO_TAR.fullmatch(source.path.name):
        return bool(_manifests(source, source.folder))
    if _is_tar(source) or "audio_filepath" not in source.json_keys or source.first_record is None:
        return False
    written = source.first_record.required("audio_filepath")
    is_of_a_shard = "shard_id" in source.json_keys or _NEMO_SHARDED_MANIFEST.fullmatch(source.path.name)
    return bool(is_of_a_shard and "/" not in written and _tar_folder(source))


def _read_nemo_tarred(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        for folder in _buckets(source.path):
            for manifest in _manifests(source, folder):
                yield from _read_manifest(source.at(manifest))
    elif _NEMO_TAR.fullmatch(source.path.name):
        yield from read_nemo_tars(source, [source.path])
    else:
        yield from _read_manifest(source)


def are_nemo_tars(source: DataSource, paths: Collection[DataPath]) -> bool:
    """Whether all the paths are tar files of the set that the source is one of."""
    are_alike = all(path.parent == source.folder and _NEMO_TAR.fullmatch(path.name) for path in paths)
    return are_alike and _is_nemo_tarred(source)


def read_nemo_tars(source: DataSource, paths: Collection[DataPath]) -> Iterator[Utterance]:
    """Reads some tar files of one set together, so that a manifest of all shards is read only once."""
    shards = {_shard_number(path) for path in paths}
    for manifest in _manifests(source, source.folder):
        number = _shard_number(manifest)
        if number is None or number in shards:
            yield from _read_manifest(source.at(manifest), shards)


def _read_manifest(source: DataSource, only: Collection[int | None] | None = None) -> Iterator[Utterance]:
    folder = _tar_folder(source)
    if folder is None:
        raise UserError(f"There is no audio_N.tar beside {source.path}. Say where they are with {ROOT_SETTING}.")

    @lru_cache(maxsize=1024)
    def finder_of(tar: DataPath) -> MemberFinder:
        return tar_member_finder(source.watch(tar))

    reader = RowReader(source, NEMO_ROWS)
    for record in rows_in(source, NEMO_ROWS):
        if "shard_id" in record.values:
            shard = record.whole("shard_id")
        else:
            shard = _shard_number(source.path)
        if shard is None:
            raise record.error("'shard_id' is missing")
        if only is not None and shard not in only:
            continue
        name = record.required("audio_filepath")
        tar = folder / f"audio_{shard}.tar"
        if not tar.is_file():
            raise record.error(f"there is no file at {tar}")
        member = finder_of(tar)(name)
        if not member:
            raise record.error(f"{tar.name} has no member '{name}'")
        yield reader.utterance(record, member, source.name_for(name, record.time("offset")))


def _buckets(folder: DataPath) -> list[DataPath]:
    """The folder itself, and its subfolders bucket1, bucket2 and so on."""
    buckets = sorted(folder.glob("bucket[0-9]*"), key=lambda path: (len(path.name), path.name))
    return [folder, *buckets]


def _manifests(source: DataSource, folder: DataPath) -> list[DataPath]:
    if not _has_tars(source.watch(folder)):
        return []
    if (folder / _NEMO_MANIFEST).is_file():
        return [folder / _NEMO_MANIFEST]
    manifests = []
    for place in (folder, source.watch(folder / _NEMO_SHARDED_FOLDER)):
        manifests += [path for path in place.glob("manifest_*") if _shard_number(path) is not None]
    require_no_gap(manifests)
    return sorted(manifests, key=lambda path: _shard_number(path) or 0)


def _tar_folder(source: DataSource) -> DataPath | None:
    folders = [source.folder, source.folder.parent]
    if source.root:
        folders = [source.root]
    return next(filter(_has_tars, folders), None)


def _has_tars(folder: DataPath) -> bool:
    # Not every folder can be listed.
    return any(folder.glob("audio_*.tar")) or (folder / "audio_0.tar").is_file()


def _shard_number(path: DataPath) -> int | None:
    found = _NEMO_TAR.fullmatch(path.name) or _NEMO_SHARDED_MANIFEST.fullmatch(path.name)
    if found:
        return int(found[1])
    return None


TAR = Format(_is_tar, _read_tar)
NEMO_TARRED = Format(_is_nemo_tarred, _read_nemo_tarred)
