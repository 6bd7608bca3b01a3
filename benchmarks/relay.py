"""Stands between a client and an HTTP server on loopback. It counts, delays, and can be switched off."""

import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from urllib.parse import unquote

REQUEST = re.compile(rb"(GET|HEAD|POST|PUT) (\S+) HTTP/1")
RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d+)", re.IGNORECASE)
SECRET = "dummy-secret"


def s3_environment(url: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


class Relay:
    def __init__(self, target_port: int) -> None:
        self.target_port, self.port, self.delay = target_port, 0, 0.0
        self.requests, self.sizes, self.sockets = [], [], []  # each request's method, path and range
        self.start()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def reset(self) -> None:
        self.requests, self.sizes = [], []

    def start(self) -> None:
        listener = socket.create_server(("127.0.0.1", self.port), backlog=128)
        self.port, self.sockets = listener.getsockname()[1], [listener]
        Thread(target=self._accept, args=(listener,), daemon=True).start()

    def stop(self) -> None:
        """Open connections break, and new ones are refused."""
        for each in self.sockets:
            close(each)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", self.target_port))
                self.sockets += [client, server]
                for ends in ((client, server, self._on_request), (server, client, self._on_reply)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, target: socket.socket, note: Callable[[bytes], None]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                note(data)
                target.sendall(data)
        close(target)

    def _on_request(self, data: bytes) -> None:
        if found := REQUEST.match(data):
            span = RANGE.search(data)
            self.requests.append((found[1].decode(), unquote(found[2]), span and (int(span[1]), int(span[2]))))
            time.sleep(self.delay)

    def _on_reply(self, data: bytes) -> None:
        self.sizes.append(len(data))


def close(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
