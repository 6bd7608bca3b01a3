"""Finds a clip in a tar file by the name that a manifest gives it."""

import re
import tarfile
from collections.abc import Mapping
from typing import BinaryIO

Span = tuple[int, int]  # an offset and a size

_LATER_SEGMENT = re.compile(r"-sub\d+(?=(?:\.\w+)?$)")  # NeMo's mark for a member that an earlier row names too
_NOT_AUDIO = ("json", "nodata", "nometa")  # what a Shar keeps beside a clip, or in its place


def table(file: BinaryIO) -> dict[str, Span]:
    """By each member's name, with and without its suffix. Raises tarfile.TarError."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        named = {each.name.removeprefix("./"): (each.offset_data, each.size) for each in tar if each.isfile()}
    parts = ((*name.rpartition("."), span) for name, span in named.items())
    return {stem: span for stem, _, suffix, span in parts if suffix not in _NOT_AUDIO} | named


def find(members: Mapping[str, Span], name: str) -> Span | None:
    return members.get(name) or members.get(_LATER_SEGMENT.sub("", name))
