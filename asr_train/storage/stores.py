"""Object stores and web servers, through fsspec. Every failure is an OSError whose text cannot hold a secret."""

import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from asr_train.core.errors import UserError, import_extra
from asr_train.core.seeds import derive_seed

LARGEST_READ = 1 << 23
UNREACHABLE = errno.EHOSTDOWN

# Each scheme's library and extra. fsspec's other schemes would read archives, local files or other machines' disks.
_LIBRARIES = {
    "s3": ("s3fs", "s3"),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "hf": ("huggingface_hub", "hub"),
}
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_WEB_HOST = re.compile(r"https?://(?:\[[^]]*\]|[^:@/]*)(?::\d+)?/")
_ROOT = re.compile(r"hf://(?:datasets/)?[^/]+/[^/@]+(?:@(?:refs/\w+/)?[^/]+)?|[^/]+//[^/]*")
_VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified")
_FIRST_READ = 1 << 16
_PAST_THE_END, _WORTH_REPEATING = 416, (408, 429)  # HTTP statuses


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
    """Only a web address writes characters as %XX."""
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
    if path and is_url(path) and (why := refusal(path)):
        raise UserError(f"Cannot use this data: {why}.")


def root_of(url: str) -> str:
    """Its bucket, host or repository."""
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
    """By the path within the folder. A recursive one has only files."""
    depth = url.count("/") - 1
    with _store(url) as store:
        found = store.find(url, detail=True).values() if recursive else store.ls(url, detail=True)
        # Some tools mark a folder with an empty object whose name ends in a slash.
        files = (each for each in found if each["type"] == "directory" or not each["name"].endswith("/"))
        named = {"/".join(each["name"].strip("/").split("/")[depth:]): _entry(each) for each in files}
    return {name: each for name, each in named.items() if name}


def read(url: str, start: int, size: int) -> bytes:
    """Fewer bytes come back only at the end of the file."""
    exactly = {"cache_type": "none"} if url.startswith("hf:") else {}
    try:
        with _store(url) as store:
            data: bytes = store.cat_file(url, start=start, end=start + size, **exactly) if size else b""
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
    """In parts that fit in memory. Without a size, to the end of the file."""
    for place in range(start, 2**62 if size is None else start + size, LARGEST_READ):
        yield (data := read(url, place, LARGEST_READ if size is None else min(LARGEST_READ, start + size - place)))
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
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        place = self._place
        end = self._size if size < 0 else min(self._place + size, self._size)
        if end <= place:
            return b""
        kept = self._held[place - self._start : end - self._start] if place >= self._start else b""
        start = place + len(kept)
        if start < end:
            ahead = 4 * len(self._held) if start == self._start + len(self._held) else 0
            wanted = max(end - start, min(ahead, LARGEST_READ), _FIRST_READ)
            self._start, self._held = start, self._fetch(start, min(wanted, self._size - start))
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
    may_have_password = ":" in host and not _WEB_HOST.match(url)  # which may hold a slash, as AWS's keys often do
    user = rest[: (rest if may_have_password else host).rfind("@") + 1]
    place = rest.removeprefix(user).partition("?")[0]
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
    require_readable(url)
    scheme = url.partition(":")[0]
    import_extra(*_LIBRARIES[scheme])
    try:
        yield _file_system(scheme, root_of(url), os.getpid())
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ESPIPE:
            raise
        raise _as_os_error(error) from None  # a library's own words may quote a signed URL or a key


@cache
def _file_system(scheme: str, root: str, process: int) -> Any:
    """A forked process needs connections of its own."""
    import fsspec

    # The Hub's client needs its listings to read a file at all.
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": scheme == "hf"}
    if scheme == "s3":  # our own retries say what they wait for, and can be interrupted
        ours = {"max_pool_connections": 32, "retries": {"max_attempts": 1}}
        options["config_kwargs"] = ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    store, _ = fsspec.url_to_fs(root, **options)
    if scheme == "s3":
        store.retries = 2
    return store


def _as_os_error(error: BaseException) -> OSError:
    """Some libraries call every failure a missing file, so the first cause decides."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    status = next(filter(None, map(_status, causes)), 0)
    kinds = " ".join(type(each).__name__ for each in causes)
    what = f"status {status}" if status else type(causes[-1]).__name__
    if status == _PAST_THE_END:
        return OSError(errno.ERANGE, what)
    if status in (401, 403) or re.search("Permission|Credential|Authentication|Profile", kinds):
        return PermissionError(errno.EACCES, f"access is refused ({what}). Check the store's credentials")
    if status == 404 or isinstance(causes[-1], FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "it does not exist")
    if (400 <= status < 500 and status not in _WORTH_REPEATING) or re.search("ValueError|Validation", kinds):
        return OSError(errno.EINVAL, f"the request is refused ({what}). Check the URL and the store's settings")
    return OSError(UNREACHABLE, f"the store cannot be reached ({what})")


def _status(error: BaseException) -> int:
    """The HTTP status, wherever each library keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    found = (getattr(each, name, None) for each in (response, error) for name in ("status_code", "status", "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), 0)
