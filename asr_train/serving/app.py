"""The server's routes, and its life from the first connection to a signal."""

import logging
import socket
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route, WebSocketRoute

from asr_train.serving.guard import Guard, as_response
from asr_train.serving.limits import Refusal
from asr_train.serving.realtime import realtime
from asr_train.serving.service import Service
from asr_train.serving.transcriptions import Transcriptions

_PAGE = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'"
_LARGEST_EVENT = 16 << 20  # bytes


def application(service: Service, key: str | None) -> Starlette:
    model = {"id": service.name, "object": "model", "created": 0, "owned_by": "asr_train"}
    routes = [
        Route("/v1/audio/transcriptions", Transcriptions(service), methods=["POST"]),
        WebSocketRoute("/v1/realtime", partial(realtime, service)),
        Route("/v1/models", partial(_json, {"object": "list", "data": [model]})),
        Route("/health", partial(_json, {"status": "ok"})),
        Route("/", partial(_file, _PAGE / "index.html")),
        *(Route(f"/{file.name}", partial(_file, file)) for file in _PAGE.iterdir()),
    ]
    guard = Middleware(Guard, key, service.limits)
    return Starlette(routes=routes, middleware=[guard], exception_handlers={HTTPException: _in_the_protocols_shape})


def run(service: Service, key: str | None, listening: socket.socket) -> None:
    """Serves until a signal comes, and lets the running requests finish."""
    # Warnings of decoding and of parsing forms quote what clients have sent.
    logging.getLogger("asr_train").setLevel(logging.ERROR)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    config = uvicorn.Config(
        application(service, key),
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws_max_size=_LARGEST_EVENT,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a pong waits behind the audio that was sent before it
    )
    uvicorn.Server(config).run([listening])


async def _json(body: object, _request: Request) -> Response:
    return JSONResponse(body)


async def _file(path: Path, _request: Request) -> Response:
    return FileResponse(path, headers={"Content-Security-Policy": _POLICY})


async def _in_the_protocols_shape(_request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return as_response(Refusal(error.detail, http_status=error.status_code))
