"""Stores that refuse, limit, compress or stall, as real ones do. Each is a server on loopback."""

import gzip
import json
import shutil
import threading
import time
from itertools import count

import pytest

from asr_train.audio.reading import load
from asr_train.core.errors import UserError
from asr_train.data.loading.workers import Workers
from asr_train.storage import block_cache, clients, retries, stores
from tests.support.corpora import write_rows
from tests.support.harness import command, finish, program
from tests.support.listing import listed, read
from tests.support.stores import S3, web_server


@pytest.fixture
def folder(tmp_path, rows, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE", str(tmp_path / "blocks"))
    (folder := tmp_path / "data").mkdir()
    for number, row in enumerate(rows):
        shutil.copy(row["audio"], folder / f"{number}.flac")
    write_rows(folder / "m.jsonl", [row | {"audio": f"{number}.flac"} for number, row in enumerate(rows)])
    yield folder
    block_cache.leave()


def usable(outcome):
    return json.loads(outcome.succeeded().out)["utterances"]


def test_403_for_what_is_not_there_is_no_refusal(folder):
    url = web_server(folder, lambda request: None if (folder / request.path[7:]).is_file() else ("", 403)).url
    assert usable(command("check", f"{url}/files/m.jsonl", "--json")) == 12
    shutil.copy(folder / "m.jsonl", folder / "m0.jsonl")
    assert len(listed(f"{url}/files/m{{0..0}}.jsonl")) == 12
    command("list", f"{url}/files/other.jsonl").refused("access is refused", "that it exists")


@pytest.mark.parametrize("after", [1, 3, 12])
@pytest.mark.parametrize("status", [401, 403])
def test_a_token_that_expires_for_a_while_costs_no_clip(folder, status, after):
    requests, expiry = count(1), []

    def expiring(request):
        if next(requests) > after and not expiry:
            expiry.append(time.monotonic())
        return ("", status) if expiry and time.monotonic() < expiry[0] + 0.7 else None

    outcome = command("check", f"{web_server(folder, expiring).url}/files/m.jsonl", "--json")
    assert usable(outcome) == 12
    assert "Reading works again" in outcome.err


def test_a_token_that_is_not_renewed_ends_the_command(folder, monkeypatch):
    monkeypatch.setattr(retries, "_TICK", 1e-3)
    monkeypatch.setattr(retries.time, "sleep", lambda seconds: None)
    url = web_server(folder, lambda request: ("", 403) if request.path.endswith("/7.flac") else None).url
    command("check", f"{url}/files/m.jsonl").refused("7.flac", "access is refused")


def test_a_server_that_would_compress_is_asked_not_to(folder):
    def compressing(request):
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return gzip.compress((folder / "m.jsonl").read_bytes())[:50], 206, {"Content-Encoding": "gzip"}

    assert len(read(f"{web_server(folder, compressing).url}/files/m.jsonl")) == 12


def test_a_proxy_is_used(folder):
    proxy, closed = web_server(folder), web_server(folder)
    closed.stop()
    variables = {"HTTP_PROXY": proxy.url, "http_proxy": proxy.url, "NO_PROXY": "", "no_proxy": ""}
    assert usable(finish(program("asr-train", "check", f"{closed.url}/files/m.jsonl", "--json", env=variables))) == 12


@pytest.mark.parametrize("header", ["Retry-After: {}", 'RateLimit: "api";r=0;t={}'])
def test_a_rate_limit_is_named_and_heeded_up_to_a_limit(folder, header):
    def limiting(seconds):
        name, value = header.format(seconds).split(": ")
        first = []

        def intercept(request):
            if request.method == "GET" and request.path.endswith("3.flac"):
                first.append(time.monotonic())
                return ("", 429, {name: value}) if time.monotonic() < first[0] + seconds else None

        return f"{web_server(folder, intercept).url}/files/m.jsonl"

    outcome = command("check", limiting(1), "--json")
    assert usable(outcome) == 12
    assert "Waiting for 2 s" in outcome.err
    command("check", limiting(3600)).refused("limits the rate", "higher limit")


@pytest.mark.parametrize("store", ["web", "hub"])
def test_a_server_that_never_answers_is_given_up(folder, monkeypatch, store):
    huggingface_hub = pytest.importorskip("huggingface_hub")
    ended = threading.Event()
    server = web_server(
        folder, lambda request: ended.wait(60) and None if request.path != "/api/datasets/a/name" else None
    )
    monkeypatch.setattr(clients, "SILENCE_SECONDS", 0.2)
    started = time.monotonic()
    if store == "hub":
        clients._limit_the_hubs_waits()
        with pytest.raises(Exception, match="timed out"):
            huggingface_hub.get_session().get(f"{server.url}/api/datasets/owner/name/tree/main", timeout=None)
    else:
        with pytest.raises(OSError, match="cannot be reached"):
            stores.read(f"{server.url}/files/m.jsonl", 0, 10)
    ended.set()
    assert time.monotonic() - started < 5


def test_the_time_of_failed_attempts_counts_towards_the_wait():
    def stalling():
        time.sleep(0.3)
        raise retries.TransientError("stalled")

    started = time.monotonic()
    with pytest.raises(UserError, match="has not come back"):
        retries.RetryPolicy(seconds=1).until_available(stalling)
    assert time.monotonic() - started < 1.9


def test_gcsfs_says_403_in_words():
    assert isinstance(clients.as_os_error(OSError("Forbidden: b/bucket/o/a\nno access")), PermissionError)


def test_no_worker_is_forked_during_a_request(folder):
    arrived, answered = threading.Event(), []

    def slow(request):
        arrived.set()
        time.sleep(0.5)
        answered.append(time.monotonic())

    url = f"{web_server(folder, slow).url}/files/m.jsonl"
    (reader := threading.Thread(target=stores.read, args=(url, 0, 10))).start()
    arrived.wait(10)
    workers = Workers(str, 1)
    assert answered
    assert list(workers.map([1])) == [(1, "1")]
    workers.close()
    reader.join()


def test_a_question_mark_may_be_part_of_a_key(folder):
    (folder / "0.flac").rename(folder / "why?.flac")
    write_rows(folder / "m.jsonl", [{"audio": "why?.flac", "text": "a"}])
    expected = load(read(folder / "m.jsonl")[0].audio).tolist()
    for url in (S3().upload(folder, "s3://speech/questions"), f"{web_server(folder).url}/files"):
        assert load(read(f"{url}/m.jsonl")[0].audio).tolist() == expected
