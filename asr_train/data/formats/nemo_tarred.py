"""NeMo's tarred sets: audio_N.tar, with one manifest or with one for each shard."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.data.formats import nemo, tar_shard
from asr_train.data.formats.source import ROOT_SETTING, Source
from asr_train.data.formats.task_fields import records_to_use

_MANIFEST = "tarred_audio_manifest.json"
_SHARDED = "sharded_manifests"
_TAR = re.compile(r"audio_(\d+)\.tar")
_SHARDED_MANIFEST = re.compile(r"manifest_(\d+)\.jsonl?")


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return any(_manifests(source, folder) for folder in _buckets(source.path))
    if _TAR.fullmatch(source.path.name):
        return source.options.version > 1 and bool(_manifests(source, source.folder))
    if tar_shard.recognises(source) or not (nemo.recognises(source) and source.first_record):
        return False
    written = source.first_record.required("audio_filepath")
    is_of_a_shard = "shard_id" in source.json_keys or _SHARDED_MANIFEST.fullmatch(source.path.name)
    return bool(is_of_a_shard and "/" not in written and _tar_folder(source))


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        for manifest in (each for folder in _buckets(source.path) for each in _manifests(source, folder)):
            yield from _read_manifest(source.at(manifest))
    elif _TAR.fullmatch(source.path.name):
        yield from read_tars(source, [source.path])
    else:
        yield from _read_manifest(source)


def are_its_tars(source: Source, paths: Collection[Path]) -> bool:
    return all(path.parent == source.folder and _TAR.fullmatch(path.name) for path in paths) and recognises(source)


def read_tars(source: Source, paths: Collection[Path]) -> Iterator[Utterance]:
    """Together, so that a manifest of all shards is read only once."""
    shards = {_number(path) for path in paths}
    for manifest in _manifests(source, source.folder):
        if _number(manifest) in (None, *shards):
            yield from _read_manifest(source.at(manifest), shards)


def _read_manifest(source: Source, only: Collection[int | None] | None = None) -> Iterator[Utterance]:
    folder = _tar_folder(source)
    if folder is None:
        raise UserError(f"There is no audio_N.tar beside {source.path}. Say where they are with {ROOT_SETTING}.")
    members_of = lru_cache(maxsize=1024)(lambda path: tar_shard.members_of(source.watch(path)))
    for record in records_to_use(source):
        shard = record.whole("shard_id") if "shard_id" in record.values else _number(source.path)
        if shard is None:
            raise record.error("'shard_id' is missing")
        if only is not None and shard not in only:
            continue
        name = record.required("audio_filepath")
        tar = folder / f"audio_{shard}.tar"
        if not tar.is_file():
            raise record.error(f"there is no file at {tar}")
        member = members_of(tar)(name)
        if not member:
            raise record.error(f"{tar.name} has no member '{name}'")
        yield nemo.utterance_of(source, record, member)


def _buckets(folder: Path) -> list[Path]:
    return [folder, *sorted(folder.glob("bucket[0-9]*"), key=lambda path: (len(path.name), path.name))]


def _manifests(source: Source, folder: Path) -> list[Path]:
    if not _has_tars(source.watch(folder)):
        return []
    if (folder / _MANIFEST).is_file():
        return [folder / _MANIFEST]
    paths = (path for each in (folder, source.watch(folder / _SHARDED)) for path in each.glob("manifest_*"))
    return sorted((path for path in paths if _number(path) is not None), key=lambda path: _number(path) or 0)


def _tar_folder(source: Source) -> Path | None:
    folders = [source.root] if source.root else [source.folder, source.folder.parent]
    return next((folder for folder in folders if _has_tars(folder)), None)


def _has_tars(folder: Path) -> bool:
    """A web server's folder cannot be listed."""
    return any(folder.glob("audio_*.tar")) or (folder / "audio_0.tar").is_file()


def _number(path: Path) -> int | None:
    found = _TAR.fullmatch(path.name) or _SHARDED_MANIFEST.fullmatch(path.name)
    if found:
        return int(found[1])
    return None
