"""What one reading of a corpus knows of its stores. Nothing is asked twice, and outages are waited for."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import TypeVar

from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.storage import stores
from asr_train.storage.clients import UNREACHABLE
from asr_train.storage.files import file_stamp
from asr_train.storage.retries import RetryPolicy, TransientError
from asr_train.storage.stores import Entry

T = TypeVar("T")

WHOLE_TREE = "/**"  # after a folder's URL, stands for all files below it
_MOST_LOOKUPS = 32  # in one folder, before it is listed instead
_REQUESTS_AT_ONCE = 32
_LARGEST_KEPT_READ = 1 << 18  # each format's test reads the start of a file again


class AccessRefused(UserError):
    """A store refuses a request, and has granted none."""


class StoreView:
    def __init__(self) -> None:
        self.version = 1 + secrets.randbits(31)  # tells the blocks of this reading from those of others in the cache
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, dict[str, Entry]] = {}
        self._trees: dict[str, dict[str, Entry]] = {}
        self._lookups: Counter[str] = Counter()
        self._unlistable: set[str] = set()
        self._witnesses: dict[str, str] = {}  # by bucket or host: a file of which it has told
        self._hidden: set[str] = set()
        self._kept_read = lru_cache(maxsize=32)(stores.read)
        self._forget_once = cache(stores.forget_listings)

    def entry(self, url: str) -> Entry | None:
        folder, _, name = url.rpartition("/")
        if url not in self._entries and url != stores.root_of(url) and stores.has_folders(url):
            if self._is_known_file(folder):
                return None
            self._lookups[folder] += 1
            if folder in self._listings or self._lookups[folder] > _MOST_LOOKUPS:
                listing = self.listing(folder)
                if folder not in self._unlistable:
                    return listing.get(name)
        if url not in self._entries:
            entry = self._ask(url, partial(self._unless_hidden, url, partial(stores.entry, url)))
            self._entries[url] = entry
            if entry and not entry.is_folder:
                self._witnesses.setdefault(stores.root_of(url), url)
        return self._entries[url]

    def listing(self, url: str) -> dict[str, Entry]:
        """A folder's entries by name. A web server has none."""
        if not stores.has_folders(url) or url in self._unlistable:
            return {}
        if url not in self._listings:
            listing = self._ask(url, partial(self._unless_hidden, url, partial(stores.listing, url)))
            if listing is None and url in self._hidden:
                self._unlistable.add(url)
                return {}
            self._listings[url] = listing or {}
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

    def stamps(self, urls: Collection[str]) -> dict[str, int | None]:
        """The stamps of many files, with 0 for a missing one, and None for one of which the store will not tell.

        A folder that holds many of them is listed, and the others are asked for side by side.
        """
        folders = Counter(url.rpartition("/")[0] for url in urls if stores.has_folders(url))
        self._lookups.update(folders)
        crowded = [folder for folder in folders if self._lookups[folder] > _MOST_LOOKUPS]
        to_list = [folder for folder in crowded if folder not in self._listings and folder not in self._unlistable]
        empty: dict[str, Entry] = {}
        for folder, listing in self._ask_all(to_list, stores.listing, empty).items():
            if listing is None:
                self._unlistable.add(folder)
            else:
                self._listings[folder] = listing
        missing = Entry(is_folder=False)
        entries: dict[str, Entry | None] = {}
        for url in urls:
            folder, _, name = url.rpartition("/")
            if folder in self._listings:
                entries[url] = self._listings[folder].get(name, missing)
        entries |= self._ask_all(set(urls) - entries.keys(), stores.entry, missing)
        return {url: None if entry is None else entry.stamp for url, entry in entries.items()}

    def require(self, url: str, request: Callable[[], T]) -> T:
        """The result of a request about something that was seen to exist."""
        result = self._ask(url, request)
        if result is None:
            raise UserError(f"{url} was removed while it was being read.")
        return result

    def _unless_hidden(self, url: str, request: Callable[[], T]) -> T | None:
        """S3 without ListBucket, and many web servers, answer 403 for what is not there.

        So does a store whose token has expired, but that one also refuses what it granted before.
        """
        try:
            return request()
        except PermissionError:
            witness = self._witnesses.get(stores.root_of(url))
            if witness is None:
                raise
        stores.entry(witness)
        try:
            return request()  # the token may just have been renewed
        except PermissionError:
            self._hidden.add(url)
            return None

    def _ask(self, url: str, request: Callable[[], T]) -> T | None:
        """The result of a request, or None if there is nothing at the URL."""

        def attempt() -> T | None:
            try:
                self._forget_once(stores.root_of(url))
                return request()
            except FileNotFoundError:
                return None
            except OSError as error:
                is_refused = isinstance(error, PermissionError)
                if is_refused and stores.root_of(url) not in self._witnesses:
                    raise AccessRefused(f"Cannot read {url}: {error.strerror}, and that it exists.") from None
                if error.errno != UNREACHABLE and not is_refused:
                    raise UserError(f"Cannot read {url}: {error.strerror}.") from None
                transient = TransientError(f"{url}: {error.strerror}", url)
                transient.pause = getattr(error, "seconds", 0.0)
                raise transient from None

        return RetryPolicy(
            remedy="Check its address, the network and your credentials", subject="the store"
        ).until_available(attempt)

    def _ask_all(self, urls: Collection[str], request: Callable[[str], T], missing: T) -> dict[str, T | None]:
        """The results of a request about each URL, with None where it is refused."""
        results: dict[str, T | None] = {}

        def ask(url: str) -> None:
            try:
                results[url] = request(url)
            except FileNotFoundError:
                results[url] = missing
            except OSError as error:
                if error.errno == UNREACHABLE:
                    raise
                results[url] = None

        def ask_the_rest() -> None:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(ask, [url for url in urls if url not in results]))

        if urls:
            self._ask(min(urls), ask_the_rest)
        return results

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
