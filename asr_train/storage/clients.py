"""The stores' own libraries: how each is set up, what its errors mean, and when a process may be forked."""

import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

UNREACHABLE = errno.EHOSTDOWN
CONNECT_SECONDS = 20.0
SILENCE_SECONDS = 60.0  # for which a server may send nothing
_TRANSFER_SECONDS = 900.0  # for one request of up to 8 MiB
_PAST_THE_END = 416  # an HTTP status, as are the next two
_TIMED_OUT = 408
_TOO_MANY_REQUESTS = 429
_USUAL_RATE_PAUSE = 10.0  # seconds, where the store does not say


class RateLimited(OSError):
    """The store asks for a pause of so many `seconds`."""

    seconds = _USUAL_RATE_PAUSE


class _Requests:
    """Counts the requests that are under way, and can hold back new ones."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running = 0
        self.forks = 0


_requests = _Requests()


def _forget_the_parents_requests() -> None:
    global _requests
    _requests = _Requests()


os.register_at_fork(after_in_child=_forget_the_parents_requests)


@contextmanager
def in_use(scheme: str, root: str) -> Iterator[Any]:
    """Yields a store's fsspec file system, for one request."""
    requests = _requests
    with requests.changed:
        requests.changed.wait_for(lambda: not requests.forks)
        requests.running += 1
    try:
        if scheme == "hf":
            _limit_the_hubs_waits()
        yield _file_system(scheme, root, os.getpid())
    finally:
        with requests.changed:
            requests.running -= 1
            requests.changed.notify_all()


@contextmanager
def idle() -> Iterator[None]:
    """Lets the running requests end, and holds back new ones, so that the process can be forked.

    A child gets each lock as it is. The Hub's library takes one in the child at once, which a reading thread may hold.
    """
    requests = _requests
    try:
        with requests.changed:
            requests.forks += 1
            requests.changed.wait_for(lambda: not requests.running, _TRANSFER_SECONDS)
        yield
    finally:
        with requests.changed:
            requests.forks -= 1
            requests.changed.notify_all()


@cache
def _file_system(scheme: str, root: str, process: int) -> Any:
    """It is cached by process, since a forked one needs connections of its own. The user's fsspec settings win."""
    import fsspec

    # The Hub's client needs its listings to read a file at all.
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": scheme == "hf"}
    users = fsspec.config.conf.get(scheme, {})
    for name, ours in _options(scheme).items():
        options[name] = users.get(name, ours)
        if isinstance(ours, dict):
            options[name] = ours | options[name]
    if scheme in ("gs", "gcs"):
        from gcsfs.core import GCSFileSystem  # the default class adds gRPC, whose own threads do not survive a fork

        return GCSFileSystem(**options)
    store, _ = fsspec.url_to_fs(root, **options)
    if scheme == "s3":
        store.retries = 2
    return store


def _options(scheme: str) -> dict[str, Any]:
    if scheme == "s3":  # our own retries say what they wait for, and can be interrupted. s3fs has time limits.
        return {"config_kwargs": {"max_pool_connections": 32, "retries": {"max_attempts": 1}}}
    if scheme in ("az", "abfs", "abfss"):
        return {"connection_timeout": CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS}
    if scheme == "hf":
        return {}
    import aiohttp

    limits = aiohttp.ClientTimeout(_TRANSFER_SECONDS, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
    if scheme in ("gs", "gcs"):
        return {"requests_timeout": limits, "session_kwargs": {"trust_env": True}}
    # A server that compresses would count a range in the compressed bytes. `trust_env` heeds HTTP_PROXY.
    return {"headers": {"Accept-Encoding": "identity"}, "client_kwargs": {"timeout": limits, "trust_env": True}}


def _limit_the_hubs_waits() -> None:
    """The Hub's client lists folders without a time limit. It is replaced after some errors, so this is repeated."""
    import huggingface_hub

    hooks = huggingface_hub.get_session().event_hooks["request"]
    if _add_time_limits not in hooks:
        hooks.append(_add_time_limits)


def _add_time_limits(request: Any) -> None:
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        kind: limits.get(kind) or SILENCE_SECONDS for kind in ("connect", "read", "write", "pool")
    }


def as_os_error(error: BaseException) -> OSError:
    """A library's error as an OSError. Some call every failure a missing file, so the first cause decides."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    status = next(filter(None, map(_status, causes)), 0)
    kinds = " ".join(type(each).__name__ for each in causes)
    what = type(causes[-1]).__name__
    if status:
        what = f"status {status}"
    if status == _PAST_THE_END:
        return OSError(errno.ERANGE, what)
    if status == _TOO_MANY_REQUESTS:
        limited = RateLimited(UNREACHABLE, "the store limits the rate of requests (status 429)")
        limited.seconds = next(filter(None, map(_pause_asked_for, causes)), limited.seconds)
        return limited
    if status in (401, 403) or re.search("Permission|Credential|Authentication|Profile", kinds):
        return PermissionError(errno.EACCES, f"access is refused ({what}). Check the store's credentials")
    if status == 404 or isinstance(causes[-1], FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "it does not exist")
    if (400 <= status < 500 and status != _TIMED_OUT) or re.search("ValueError|Validation", kinds):
        return OSError(errno.EINVAL, f"the request is refused ({what}). Check the URL and the store's settings")
    return OSError(UNREACHABLE, f"the store cannot be reached ({what})")


def _status(error: BaseException) -> int:
    """The HTTP status, wherever each library keeps it."""
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs
        return 403
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    for holder in (response, error):
        for name in ("status_code", "status", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return 0


def _pause_asked_for(error: BaseException) -> float | None:
    """The seconds in Retry-After, or in the Hub's RateLimit, such as "api";r=0;t=55."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    if not isinstance(headers, Mapping):
        return None
    found = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    if found:
        return float(found[1]) + 1
    return None
