"""Decides who may use the server, and how much of it, before a request's body is read."""

import asyncio
import hmac
import ipaddress
import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import unquote

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asr_train.core.errors import UserError
from asr_train.serving.limits import Limits, Refusal

logger = logging.getLogger(__name__)

KEY_VARIABLE = "ASR_TRAIN_API_KEY"
_KEY_IN_A_SUBPROTOCOL = "openai-insecure-api-key."  # a browser can give a WebSocket no header
_LONGEST_STALL = 30  # seconds, of an upload


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def as_refusal(error: Exception) -> Refusal:
    """What the client is told. A fault of ours is logged without its message, which could quote a user's words."""
    if isinstance(error, UserError):
        return Refusal.of(error)
    logger.error(
        "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal("The server failed on this request. Its log has the place.", http_status=500)


def as_response(refusal: Refusal) -> JSONResponse:
    headers = {"Retry-After": "1"} if refusal.http_status == 429 else {}
    return JSONResponse(refusal.as_json(), refusal.http_status, headers)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, limits: Limits) -> None:
        self._app = app
        self._key = key
        self._limits = limits
        self._running = Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        connection = HTTPConnection(scope)
        try:
            self._require_our_origin(connection)
            if not scope["path"].startswith("/v1/"):
                await self._app(scope, receive, send)
                return
            self._require_the_key(connection)
            if scope["type"] == "http":
                self._require_size(int(connection.headers.get("content-length", 0)))
                receive = partial(self._receive_body, receive, Counter())
            with self._place(scope["type"]):
                await self._app(scope, receive, send)
        except Refusal as refusal:
            await as_response(refusal)(scope, receive, send)

    def _require_our_origin(self, connection: HTTPConnection) -> None:
        # Any site can make its own name resolve to this machine, and would then be of the same origin.
        if not self._key and not is_loopback(connection.url.hostname or ""):
            raise Refusal(f"Without {KEY_VARIABLE}, this server answers only as localhost.", http_status=403)
        origin = connection.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != connection.headers.get("host"):
            raise Refusal("Pages of other origins cannot use this server.", http_status=403)

    def _require_the_key(self, connection: HTTPConnection) -> None:
        if not self._key:
            return
        offered = [connection.headers.get("authorization", "").partition(" ")[2]]
        for subprotocol in connection.scope.get("subprotocols", ()):
            offered.append(unquote(subprotocol.removeprefix(_KEY_IN_A_SUBPROTOCOL)))
        if not any(hmac.compare_digest(each.encode(), self._key.encode()) for each in offered):
            raise Refusal("The API key is missing or wrong.", http_status=401)

    def _require_size(self, size: int) -> None:
        most = self._limits.max_megabytes
        if size > most * 1e6:
            raise Refusal(f"A request may have {most:g} MB. Compress the audio, or cut it.", "file", 413)

    async def _receive_body(self, receive: Receive, body: Counter[str]) -> Message:
        """Counts the bytes, since a request need not state its length."""
        try:
            message = await asyncio.wait_for(receive(), None if body["ended"] else _LONGEST_STALL)
        except TimeoutError:
            raise Refusal(f"Nothing of the request has come for {_LONGEST_STALL} s.", http_status=408) from None
        body["bytes"] += len(message.get("body", b""))
        body["ended"] += not message.get("more_body")
        self._require_size(body["bytes"])
        return message

    @contextmanager
    def _place(self, kind: str) -> Iterator[None]:
        most = self._limits.max_requests if kind == "http" else self._limits.max_streams
        if self._running[kind] >= most:
            raise Refusal(f"The server is busy with {most} others. Try again shortly.", http_status=429)
        self._running[kind] += 1
        try:
            yield
        finally:
            self._running[kind] -= 1
