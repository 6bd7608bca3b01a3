"""Google's and Azure's own clients, against stand-ins on loopback. Each runs in a process of its own."""

import base64
import importlib.util
import sys
import threading
import time

import pytest

from tests.support.harness import finish, program
from tests.support.stores import serve

CONTENT = b"0123456789"
READ = """
import sys
from asr_train.storage import clients, stores
clients._TRANSFER_SECONDS = 2
for url in sys.argv[1:]:
    try:
        print(stores.read(url, 2, 3).decode())
    except OSError as error:
        print(type(error).__name__, error.strerror)
"""


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"{library} is not installed")


@pytest.fixture
def store():
    """The stand-in's address, and the Authorization header of each request. A file's name says how it answers."""
    import flask

    app, logins, ended = flask.Flask("cloud"), [], threading.Event()

    @app.get("/<path:name>")
    def answer(name):
        headers = flask.request.headers
        logins.append(headers.get("Authorization", ""))
        if name.endswith("silent"):
            ended.wait(120)
        if name.endswith("forbidden"):
            return {"error": {"code": 403, "message": "no access"}}, 403
        if name.endswith("missing"):
            return {"error": {"code": 404, "message": "no object"}}, 404, {"x-ms-error-code": "BlobNotFound"}
        first, last = map(int, headers.get("x-ms-range", headers.get("Range")).removeprefix("bytes=").split("-"))
        about = {"Content-Range": f"bytes {first}-{last}/{len(CONTENT)}", "x-ms-blob-type": "BlockBlob"}
        return CONTENT[first : last + 1], 206, about

    yield f"127.0.0.1:{serve(app)}", logins
    ended.set()


@needs("gcsfs")
def test_google_clouds_answers_are_told_apart_and_its_silence_ends(store):
    address, _ = store
    # Without these, the client would look for credentials and for Google's metadata server.
    offline = {"FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true", "GCE_METADATA_HOST": address}
    urls = [f"gs://bucket/{name}" for name in ("clip", "forbidden", "missing", "silent")]
    started = time.monotonic()
    outcome = finish(program(sys.executable, "-c", READ, *urls, env=offline | {"STORAGE_EMULATOR_HOST": address}))
    assert outcome.out, outcome.err
    clip, forbidden, missing, silent = outcome.out.splitlines()
    assert clip == "234"
    assert forbidden.startswith("PermissionError")
    assert missing.startswith("FileNotFoundError")
    assert "cannot be reached" in silent
    assert time.monotonic() - started < 100


@needs("adlfs")
def test_azure_uses_a_login_and_its_answers_are_told_apart(store):
    address, logins = store
    key = base64.b64encode(b"made up").decode()
    login = f"DefaultEndpointsProtocol=http;AccountName=ann;AccountKey={key};BlobEndpoint=http://{address}/ann"
    script = READ + "with clients.in_use('az', 'az://box') as store:\n    print(store.anon)"
    urls = [f"az://box/{name}" for name in ("clip", "forbidden", "missing")]
    outcome = finish(program(sys.executable, "-c", script, *urls, env={"AZURE_STORAGE_CONNECTION_STRING": login}))
    assert outcome.out, outcome.err
    clip, forbidden, missing, is_anonymous = outcome.out.splitlines()
    assert clip == "234"
    assert forbidden.startswith("PermissionError")
    assert missing.startswith("FileNotFoundError")
    assert is_anonymous == "False"
    assert all(each.startswith("SharedKey ann:") for each in logins)
