"""Stands between a client and an HTTP server on loopback. It counts, delays, and can be switched off."""

import re
import socket
import time
from contextlib import suppress
from threading import Thread
from urllib.parse import unquote

REQUEST = re.compile(rb"(GET|HEAD|POST|PUT) (\S+) HTTP/1")
RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d+)", re.IGNORECASE)


class Relay:
    def __init__(self, target_port):
        self.target_port, self.port, self.delay = target_port, 0, 0.0
        self.requests, self.sizes, self.sockets = [], [], []  # each request's method, path and range
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def reset(self):
        self.requests, self.sizes = [], []

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port), backlog=128)
        self.port, self.sockets = listener.getsockname()[1], [listener]
        Thread(target=self._accept, args=(listener,), daemon=True).start()

    def stop(self):
        """Open connections break, and new ones are refused."""
        for each in self.sockets:
            close(each)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", self.target_port))
                self.sockets += [client, server]
                for ends in ((client, server, self._on_request), (server, client, self._on_reply)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, note):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                note(data)
                target.sendall(data)
        close(target)

    def _on_request(self, data):
        if found := REQUEST.match(data):
            span = RANGE.search(data)
            self.requests.append((found[1].decode(), unquote(found[2]), span and (int(span[1]), int(span[2]))))
            time.sleep(self.delay)

    def _on_reply(self, data):
        self.sizes.append(len(data))


def close(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
