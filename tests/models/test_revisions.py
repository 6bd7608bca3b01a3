"""Models from a Hub on loopback, whose main branch moves and which then goes away."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from safetensors.torch import load_file, save_file

from tests.support.harness import command, finish, program

FIRST, SECOND, NAME = "a" * 40, "b" * 40, "someone/whisper"


@contextmanager
def serving(commits, branches):
    """`commits` has each one's folder. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
            commit = branches.get(revision, revision)
            found = commit in commits and (commits[commit] / name).is_file()
            content = (commits[commit] / name).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(content)))
            if commit in commits:
                self.send_header("X-Repo-Commit", commit)
            if found:
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound" if name else "RevisionNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_lora_model_outlives_a_change_upstream_and_works_offline(tmp_path, hub, new_run, valid_set):
    changed, branches = shutil.copytree(hub / "whisper", tmp_path / "changed"), {"main": FIRST}
    weights = {name: weight + 0.1 for name, weight in load_file(changed / "model.safetensors").items()}
    save_file(weights, changed / "model.safetensors", {"format": "pt"})
    run = new_run(tmp_path / "run", "whisper", f"model.pretrained={NAME}@main", "model.lora.rank=2", "objective=dpo")
    run.settings.append(f"objective.reference={NAME}")

    def tool(cache, *arguments):
        environment = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / cache), "NO_PROXY": "127.0.0.1"}
        return finish(program("asr-train", *arguments, env=environment | {"HF_HUB_OFFLINE": "0"}), seconds=90)

    with serving({FIRST: hub / "whisper", SECOND: changed}, branches) as address:
        tool("first", "train", *run.settings, "train.max_steps=1").succeeded()
        branches["main"] = SECOND
        tool("second", "train", *run.settings, "train.max_steps=2").succeeded()
        assert json.loads((run.folder / "final/model.json").read_text())["revisions"] == {"whisper": FIRST, NAME: FIRST}
        elsewhere = [*run.settings, f"output_dir={tmp_path}/other", f"model.pretrained={NAME}", "model.revision=v9"]
        tool("second", "train", *elsewhere).refused(NAME, "at revision v9")
    assert f"{FIRST}, from the cache" in tool("second", "transcribe", run.folder, valid_set).succeeded().err
    offline = tool("first", "transcribe", NAME, valid_set).succeeded()
    assert offline.out == command("transcribe", hub / "whisper", valid_set).succeeded().out


def test_a_folder_has_no_revision(tmp_path, new_run):
    new_run(tmp_path, "whisper", "model.revision=main").attempt().refused("is a folder")
