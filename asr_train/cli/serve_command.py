"""`serve`: one model behind OpenAI's transcription protocol."""

import logging
import os
import socket
from argparse import Namespace
from pathlib import Path

from asr_train.cli.data_commands import decoding_options
from asr_train.cli.model_commands import model_choice
from asr_train.core.errors import UserError, import_extra
from asr_train.inference.transcribing import open_for_decoding
from asr_train.serving.limits import Limits
from asr_train.serving.scheduler import thread_with_all_cores
from asr_train.serving.service import Service

logger = logging.getLogger(__name__)


def serve(options: Namespace) -> None:
    for package in ("starlette", "uvicorn", "python_multipart", "websockets"):
        import_extra(package, "serve")
    from asr_train.serving import app, guard

    key = os.environ.get(guard.KEY_VARIABLE) or None
    if not key and not guard.is_loopback(options.host):
        raise UserError(f"Other machines could use a server on '{options.host}'. Set {guard.KEY_VARIABLE} to a secret.")
    limits = Limits(options.max_megabytes, options.max_minutes, options.max_requests, options.max_streams)
    with _listening(options.host, options.port) as listening:
        model_thread = thread_with_all_cores()
        opened = open_for_decoding(model_choice(options))
        name = Path(options.model).resolve().name
        service = Service(name, opened, decoding_options(options).settings, limits, model_thread)
        host = f"[{options.host}]" if listening.family == socket.AF_INET6 else options.host
        address = f"http://{host}:{listening.getsockname()[1]}"
        logger.info("Open %s to try the model. The base URL for OpenAI's clients follows. Ctrl-C stops.", address)
        print(f"{address}/v1", flush=True)
        app.run(service, key, listening)


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits 40 ms behind its headers
    return listening
