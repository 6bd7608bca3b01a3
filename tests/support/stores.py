"""An S3 server, and a web server that also answers as Hugging Face's Hub does, on loopback."""

import logging
import os
import zlib
from itertools import count
from threading import Thread

from benchmarks.relay import SECRET, Relay, s3_environment


def serve(app):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    return server.port


class S3(Relay):
    def __init__(self):
        import boto3
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__(serve(create_backend_app("s3")))
        os.environ.update(s3_environment(self.url))
        self.client, self.numbers = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.target_port}"), count()
        self.client.create_bucket(Bucket="speech")

    def upload(self, folder, url=None):
        """Returns the folder's URL."""
        url = url or f"s3://speech/corpus-{next(self.numbers)}"
        for path in filter(lambda each: each.is_file(), folder.rglob("*")):
            self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    def put(self, url, content):
        self.client.put_object(Bucket="speech", Key=url.removeprefix("s3://speech/"), Body=content)

    def remove(self, url):
        self.client.delete_object(Bucket="speech", Key=url.removeprefix("s3://speech/"))

    def fetched(self, suffix):
        return [(path, span) for method, path, span in self.requests if method == "GET" and path.endswith(suffix)]


def web_server(folder, intercept=lambda request: None):
    """Serves the folder under /files, without ranges under /whole, and as the data set owner/name.

    `intercept` may answer a request in its place.
    """
    import flask

    app = flask.Flask("web")
    app.before_request(lambda: intercept(flask.request))

    @app.get("/files/<path:name>")
    @app.get("/datasets/owner/name/resolve/main/<path:name>")
    def file(name):
        return flask.send_from_directory(folder, name)

    @app.get("/whole/<path:name>")
    def whole(name):
        return flask.send_from_directory(folder, name, conditional=False)

    @app.get("/status/<int:status>/<path:name>")
    def failure(status, name):
        return f"Your key {SECRET} is wrong.", status

    @app.get("/api/datasets/<owner>/<name>")
    def repository(owner, name):
        return {"id": "owner/name"} if name == "name" else ({}, 404, {"X-Error-Code": "RepoNotFound"})

    @app.get("/api/datasets/owner/name/tree/main", defaults={"name": ""})
    @app.get("/api/datasets/owner/name/tree/main/<path:name>")
    def tree(name):
        if not (folder / name).is_dir():
            return {}, 404, {"X-Error-Code": "EntryNotFound"}
        paths = (folder / name).glob("**/*" if flask.request.args["recursive"].lower() == "true" else "*")
        return [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(folder)),
                "size": path.stat().st_size,
                "oid": "0" if path.is_dir() else f"{zlib.crc32(path.read_bytes()):x}",
            }
            for path in paths
        ]

    return Relay(serve(app))
