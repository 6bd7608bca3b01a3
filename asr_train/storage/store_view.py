"""What one reading of a corpus knows of its stores. Nothing is asked twice, and outages are waited for."""

import secrets
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import TypeVar

from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.storage import stores
from asr_train.storage.files import file_stamp
from asr_train.storage.retries import RetryPolicy, TransientError
from asr_train.storage.stores import Entry

T = TypeVar("T")

WHOLE_TREE = "/**"  # after a folder's URL, stands for all files below it
_MOST_LOOKUPS = 32  # in one folder, before it is listed instead
_LARGEST_KEPT_READ = 1 << 18  # each format's test reads the start of a file again


class StoreView:
    def __init__(self) -> None:
        self.version = 1 + secrets.randbits(31)  # tells the blocks of this reading from those of others in the cache
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, dict[str, Entry]] = {}
        self._trees: dict[str, dict[str, Entry]] = {}
        self._lookups: Counter[str] = Counter()
        self._kept_read = lru_cache(maxsize=32)(stores.read)
        self._forget_once = cache(stores.forget_listings)

    def entry(self, url: str) -> Entry | None:
        folder, _, name = url.rpartition("/")
        if url not in self._entries and url != stores.root_of(url) and stores.has_folders(url):
            if self._is_known_file(folder):
                return None
            self._lookups[folder] += 1
            if folder in self._listings or self._lookups[folder] > _MOST_LOOKUPS:
                return self.listing(folder).get(name)
        if url not in self._entries:
            self._entries[url] = self._ask(url, partial(stores.entry, url))
        return self._entries[url]

    def listing(self, url: str) -> dict[str, Entry]:
        """A folder's entries by name. A web server has none."""
        if not stores.has_folders(url):
            return {}
        if url not in self._listings:
            self._listings[url] = self._ask(url, partial(stores.listing, url)) or {}
        return self._listings[url]

    def tree(self, url: str) -> dict[str, Entry]:
        """The files at any depth, by their path within the folder."""
        if url not in self._trees:
            self._trees[url] = self._ask(url, partial(stores.listing, url, recursive=True)) or {}
            self._listings = _listings_of(url, self._trees[url]) | self._listings
        return self._trees[url]

    def read(self, url: str, start: int, size: int) -> bytes:
        if size <= _LARGEST_KEPT_READ:
            return self.require(url, partial(self._kept_read, url, start, size))
        return self.require(url, partial(stores.read, url, start, size))

    def stamp(self, path: str) -> int:
        """A number that changes with a file or folder, on a disk or in a store. It is 0 if there is none."""
        if not stores.is_url(path):
            return file_stamp(path)
        if path.endswith(WHOLE_TREE):
            return derive_seed(sorted(self.tree(path.removesuffix(WHOLE_TREE)).items()))
        entry = self.entry(path)
        if entry is None:
            return 0
        if entry.is_folder:
            return derive_seed(sorted(self.listing(path).items()))
        return entry.stamp

    def require(self, url: str, request: Callable[[], T]) -> T:
        """The result of a request about something that was seen to exist."""
        result = self._ask(url, request)
        if result is None:
            raise UserError(f"{url} was removed while it was being read.")
        return result

    def _ask(self, url: str, request: Callable[[], T]) -> T | None:
        """The result of a request, or None if there is nothing at the URL."""

        def attempt() -> T | None:
            try:
                self._forget_once(stores.root_of(url))
                return request()
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno != stores.UNREACHABLE:
                    raise UserError(f"Cannot read {url}: {error.strerror}.") from None
                raise TransientError(f"{url}: {error.strerror}", url) from None

        return RetryPolicy(remedy="Check its address and the network", subject="the store").until_available(attempt)

    def _is_known_file(self, url: str) -> bool:
        folder, _, name = url.rpartition("/")
        entry = self._entries.get(url) or self._listings.get(folder, {}).get(name)
        return entry is not None and not entry.is_folder


def _listings_of(url: str, tree: dict[str, Entry]) -> dict[str, dict[str, Entry]]:
    """The listing of each folder in a tree, by its URL."""
    listings: dict[str, dict[str, Entry]] = {}
    for path, entry in tree.items():
        *subfolders, name = path.split("/")
        folder = url
        for subfolder in subfolders:
            listings.setdefault(folder, {})[subfolder] = Entry(is_folder=True)
            folder += f"/{subfolder}"
        listings.setdefault(folder, {})[name] = entry
    return listings
