"""Object stores and web servers, through fsspec. Every failure is an OSError whose text cannot hold a secret."""

import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from asr_train.core.errors import UserError, import_extra
from asr_train.core.seeds import derive_seed
from asr_train.storage import clients

LARGEST_READ = 1 << 23

# Each scheme's library and extra. fsspec's other schemes would read archives, local files or other machines' disks.
_LIBRARIES = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "az": ("adlfs", "azure"),
    "abfs": ("adlfs", "azure"),
    "abfss": ("adlfs", "azure"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
    "hf": ("huggingface_hub", "hub"),
}
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_WEB_HOST = re.compile(r"https?://(?:\[[^]]*\]|[^:@/]*)(?::\d+)?/")
_ROOT = re.compile(r"hf://(?:datasets/)?[^/]+/[^/@]+(?:@(?:refs/\w+/)?[^/]+)?|[^/]+//[^/]*")
_VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified")
_FIRST_READ = 1 << 16
_QUERY = re.compile(r"\?[^=?]*+=.*", re.DOTALL)  # without an equals sign after it, a question mark is part of a key


class Entry(NamedTuple):
    is_folder: bool
    size: int = 0
    stamp: int = 0  # changes with a file's content


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def without_secrets(url: str) -> str:
    scheme, _, place, _ = _parts(url)
    return f"{scheme}://{place}"


def unescaped(url: str) -> str:
    """The URL with each %XX as its character. Only a web address writes them so."""
    if has_folders(url):
        return url
    return unquote(url)


def refusal(url: str) -> str | None:
    """Why a URL is not read. URLs are stored in indexes, configs and logs, so they may hold no credentials."""
    scheme, user, _, query = _parts(url)
    if scheme not in _LIBRARIES:
        return f"{without_secrets(url)} is not read, since a URL must start with one of {', '.join(_LIBRARIES)}"
    is_container = scheme.startswith("abfs") and ":" not in user
    if query or (user and not is_container):
        return (
            f"the URL of {without_secrets(url)} has a user, a password or a query, which would be saved and logged. "
            "Give credentials through the store's own environment variables"
        )
    return None


def require_readable(path: str | None) -> None:
    if not path or not is_url(path):
        return
    why = refusal(path)
    if why:
        raise UserError(f"Cannot use this data: {why}.")


def has_query(path: str) -> bool:
    return _QUERY.search(path) is not None


def root_of(url: str) -> str:
    """A URL's bucket, host or repository."""
    found = _ROOT.match(url)
    assert found
    return found[0]


def has_folders(url: str) -> bool:
    return not url.startswith(("http://", "https://"))


def forget_listings(url: str) -> None:
    with _store(url) as store:
        store.invalidate_cache()


def entry(url: str) -> Entry:
    with _store(url) as store:
        return _entry(store.info(url))


def listing(url: str, recursive: bool = False) -> dict[str, Entry]:
    """A folder's entries, by their path within it. A recursive listing has only files."""
    depth = url.count("/") - 1
    entries = {}
    with _store(url) as store:
        found = store.find(url, detail=True).values() if recursive else store.ls(url, detail=True)
        for details in found:
            # Some tools mark a folder with an empty object whose name ends in a slash.
            is_marker = details["type"] != "directory" and details["name"].endswith("/")
            name = "/".join(details["name"].strip("/").split("/")[depth:])
            if name and not is_marker:
                entries[name] = _entry(details)
    return entries


def read(url: str, start: int, size: int) -> bytes:
    """A range of a file's bytes. Fewer come back only at its end."""
    if not size:
        return b""
    options = {}
    if url.startswith("hf:"):
        options["cache_type"] = "none"  # or the Hub's client would read ahead
    try:
        with _store(url) as store:
            data: bytes = store.cat_file(url, start=start, end=start + size, **options)
    except OSError as error:
        if error.errno == errno.ERANGE:
            return b""
        raise
    if len(data) > max(size, LARGEST_READ):
        raise OSError(errno.ESPIPE, "its server sends only whole files, and this one is too large for that")
    if len(data) > size:
        return data[start : start + size]
    return data


def stream(url: str, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    """A range of a file, in parts that fit in memory. Without a size, it reaches to the file's end."""
    end = 2**62 if size is None else start + size
    for place in range(start, end, LARGEST_READ):
        data = read(url, place, min(LARGEST_READ, end - place))
        yield data
        if len(data) < LARGEST_READ:
            return


class RangeFile(io.RawIOBase):
    """A file that is read by `fetch(start, size)`. For as long as it is read in order, it fetches ever more ahead."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._place = 0
        self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}
        self._place = origins[whence] + offset
        return self._place

    def read(self, size: int = -1) -> bytes:
        place = self._place
        end = self._size
        if size >= 0:
            end = min(place + size, end)
        if end <= place:
            return b""
        kept = b""
        if place >= self._start:
            kept = self._held[place - self._start : end - self._start]
        start = place + len(kept)
        if start < end:
            wanted = max(end - start, _FIRST_READ)
            is_in_order = start == self._start + len(self._held)
            if is_in_order:
                wanted = max(wanted, min(4 * len(self._held), LARGEST_READ))
            self._held = self._fetch(start, min(wanted, self._size - start))
            self._start = start
            kept += self._held[: end - start]
        self._place += len(kept)
        return kept

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _parts(url: str) -> tuple[str, str, str, str]:
    """The scheme, the user with any password and the @, the host with the path, and the query with its mark."""
    scheme, _, rest = url.partition("://")
    host = rest.partition("/")[0]
    may_have_password = ":" in host and not _WEB_HOST.match(url)
    authority = rest if may_have_password else host  # a password may hold a slash, as AWS's keys often do
    user = rest[: authority.rfind("@") + 1]
    place = _QUERY.sub("", rest.removeprefix(user))
    if not has_folders(url):
        place = place.partition("?")[0]
    return scheme, user, place, rest.removeprefix(user + place)


def _entry(details: dict[str, Any]) -> Entry:
    if details["type"] == "directory":
        return Entry(is_folder=True)
    if details.get("size") is None:
        raise OSError(errno.ESPIPE, "its server does not say how large it is")
    version = next((str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key)), "")
    return Entry(False, details["size"], derive_seed(details["size"], version))


@contextmanager
def _store(url: str) -> Iterator[Any]:
    """Yields the URL's file system, and turns whatever it raises into an OSError."""
    require_readable(url)
    scheme = url.partition(":")[0]
    import_extra(*_LIBRARIES[scheme])
    try:
        with clients.in_use(scheme, root_of(url)) as store:
            yield store
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ESPIPE:
            raise
        raise clients.as_os_error(error) from None  # a library's own words may quote a signed URL or a key
