"""Corpora in an S3 server, on a web server and on the Hub, all on loopback, beside the same on disk."""

import io
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from asr_train.audio.reading import AudioError, load
from asr_train.cli.main import train_main
from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data import formats
from asr_train.data.formats import text_files
from asr_train.data.formats.source import Format
from asr_train.data.sampling.partition import NOBODY, Owners
from asr_train.data.sampling.requests import Topology
from asr_train.storage import block_cache, pieces, stores
from asr_train.storage.paths import as_path, walk
from asr_train.storage.prefetch import prefetched
from asr_train.storage.store_view import StoreView
from benchmarks.relay import SECRET
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.formats import WRITERS, dataset, nemo_tarred, parquet, shar
from tests.support.harness import Job, Run, assert_identical, command, finish, program
from tests.support.listing import listed, read
from tests.support.marks import exhaustive_but
from tests.support.stores import S3, web_server


@pytest.fixture(scope="session")
def server():
    return S3()


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE", str(tmp_path / "blocks"))
    server.reset()
    server.delay = 0
    yield server
    block_cache.leave()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def with_own_audio(folder, rows):
    shutil.copytree(rows[0]["audio"].rpartition("/")[0], folder / "语音 data", ignore=shutil.ignore_patterns("*.jsonl"))
    return [row | {"audio": str(folder / "语音 data" / row["audio"].rpartition("/")[2])} for row in rows]


def essentials(path, *options):
    return [(row["id"], row["duration"], row["text"]) for row in listed(path, *options)]


def assert_same_samples(utterances, rows):
    for utterance, row in zip(utterances, rows, strict=True):
        np.testing.assert_array_equal(load(utterance.audio), soundfile.read(row["audio"], dtype="float32")[0])


HOLD_THEIR_AUDIO = {"wenet_shards", "commonvoice", "librispeech", "ljspeech", "nemo_tarred", "shar", "parquet"}
HOLD_THEIR_AUDIO |= {"saved_dataset"}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_from_a_store_as_from_disk(tmp_path, folder, s3, rows, name):
    data = WRITERS[name](folder, rows if name in HOLD_THEIR_AUDIO else with_own_audio(folder, rows))
    expected, url = [(row[0], row[2]) for row in essentials(data)], s3.upload(folder)
    shutil.rmtree(folder)
    remote, root = url + str(data).removeprefix(str(folder)), None if name in HOLD_THEIR_AUDIO else url
    relisted = write_rows(tmp_path / "listed", listed(remote, *["--audio-root", url] * bool(root)))
    assert [(row["id"], row["text"]) for row in read_rows(relisted)] == expected
    assert_same_samples(read(remote, audio_root=root), rows)
    if name != "nemo":  # whose writer states false durations
        assert_same_samples(read(relisted, allow_remote=True), rows)


def test_a_new_format_is_one_entry_and_reads_from_a_store_unawares(folder, s3, rows, monkeypatch):
    def read_arrows(source):
        for number, line in text_files.lines(source.path):
            written, text = line.split(" => ")
            record = text_files.Record({}, source.path, number)
            yield Utterance(source.name_for(written), source.audio(record, written), text)

    monkeypatch.setitem(formats.READERS, "arrows", Format(lambda source: " => " in source.head, read_arrows))
    shutil.copy(rows[0]["audio"], folder / "a.flac")
    (folder / "list").write_text("a.flac => hello\n")
    expected = [("a", soundfile.info(folder / "a.flac").duration, "hello")]
    assert essentials(folder / "list") == expected
    assert essentials(f"{s3.upload(folder)}/list") == expected


def test_a_path_in_a_store_answers_as_pathlib_does(folder, s3):
    for name in ("a.b.txt", "b", "sub/c.txt", "sub/deep/d.txt", "sub/.hidden"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    remote = as_path(s3.upload(folder), StoreView())

    def answers(root, name):
        path = root / name
        found = [path.name, path.stem, path.suffix, path.exists(), path.is_dir(), path.is_file()]
        others = [path.parent, path.with_name("x"), path.with_suffix(".y"), *sorted(path.glob("*.txt"))]
        if path.is_dir():
            others += sorted(path.iterdir())
            others += walk(path, watch=lambda name: None)
        if path.is_file():
            with path.open("rb") as file:
                found += [path.stat().st_size, file.read()]
        return found + [str(other.relative_to(root)) for other in others]

    for name in ("a.b.txt", "b", "sub", "sub/deep", "sub/c.txt", "nothing", "b/below"):
        assert answers(remote, name) == answers(folder, name)


def test_recordings_with_their_transcripts(folder, s3):
    soundfile.write(folder / "talk.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 48_000), 16000)
    (folder / "more").mkdir()
    shutil.copy(folder / "talk.flac", folder / "more" / "call.flac")
    (folder / "talk.en.srt").write_text("1\n00:00:00,500 --> 00:00:01,750\nab\n")
    grid = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n3\n<exists>\n1\n"IntervalTier"\n"a"\n0\n3\n1\n'
    (folder / "more" / "call.TextGrid").write_text(f'{grid}1\n2\n"cd"\n')
    (folder / ".hidden.wav").write_text("")
    url = s3.upload(folder)
    s3.put(f"{url}/more/", b"")
    assert essentials(url) == essentials(folder) == [("talk-0001", 1.25, "ab"), ("call-0001", 1.0, "cd")]
    for ours, theirs in zip(read(url), read(folder), strict=True):
        np.testing.assert_array_equal(load(ours.audio), load(theirs.audio))


def test_rows_reach_the_network_only_with_permission(tmp_path, folder, s3, rows):
    own = with_own_audio(folder, rows)
    url = s3.upload(folder)
    manifest = write_rows(tmp_path / "urls.jsonl", [r | {"audio": r["audio"].replace(str(folder), url)} for r in own])
    (tmp_path / "list.txt").write_text(f"{url}/0.tar\n")
    for data in (manifest, tmp_path / "list.txt"):
        command("list", data).refused("line 1", "data.allow_remote=true", "--allow-remote")
    with pytest.raises(AudioError, match="missing audio"):
        load(AudioRef(read_rows(manifest)[0]["audio"]))
    assert_same_samples(read(manifest, audio_root=str(folder)), rows)
    assert not s3.requests
    assert essentials(manifest, "--allow-remote") == essentials(write_rows(tmp_path / "own.jsonl", own))
    command("list", manifest).refused("--allow-remote")
    s3.put(f"{url}/urls.jsonl", manifest.read_bytes())
    command("list", f"{url}/urls.jsonl").refused("--allow-remote")


def test_a_relative_path_stays_in_its_bucket(s3, rows):
    s3.put("s3://speech/a.flac", Path(rows[0]["audio"]).read_bytes())
    s3.put("s3://speech/deep/er/m.jsonl", b'{"audio": "a.flac"}\n{"audio": "../../../other/b.flac"}')
    paths = [each.audio.path for each in read("s3://speech/deep/er/m.jsonl")]
    assert paths == ["s3://speech/a.flac", "s3://speech/other/b.flac"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"s3://key:{SECRET}@speech/a.jsonl", "environment"),
        (f"s3://key:12/{SECRET}@speech/a.jsonl", "environment"),
        (f"http://127.0.0.1:a/{SECRET}@127.0.0.1:9/a.jsonl", "environment"),
        (f"https://127.0.0.1:9/a.jsonl?token={SECRET}", "environment"),
        (f"s3://speech/a.jsonl?token&sig={SECRET}", "environment"),
        (f"ftp://user:{SECRET}@127.0.0.1/a.jsonl", "must start with one of s3"),
        ("zip://a.jsonl::file:///a.zip", "must start with one of s3"),
    ],
)
def test_secrets_and_other_schemes_are_refused(tmp_path, url, message):
    manifest = write_rows(tmp_path / "m.jsonl", [{"audio": url}])
    training = Run(tmp_path / "run", f"'{url}'").attempt()
    for outcome in (command("list", url), command("list", manifest, "--allow-remote"), training):
        assert SECRET not in outcome.refused(message).err
    assert not (tmp_path / "run").exists()


def test_mistakes_name_their_cause(s3, folder):
    command("list", "s3://speech/nothing.jsonl").refused("There is nothing at s3://speech/nothing.jsonl")
    command("list", "s3://no-such-bucket/a.jsonl").refused("There is nothing at")
    command("list", "owner/name").refused("hf://datasets/owner/name")
    write_rows(folder / "m.jsonl", [{"audio": f"{number}.wav", "duration": 1} for number in range(30)])
    (folder / "broken.jsonl").write_text('{"audio": "a.wav"}\n{"audio"')
    url = s3.upload(folder)
    command("list", f"{url}/m.jsonl").refused("line 20", "nor any of the rows before it")
    command("list", f"{url}/m.jsonl", "--audio-root", f"{url}/nowhere").refused("not a folder")
    command("list", f"{url}/broken.jsonl").refused(f"{url}/broken.jsonl, line 2")
    assert SECRET not in command("list", f"{web_server(folder).url}/status/403/m.jsonl").refused("credentials").err


@pytest.mark.parametrize("write", [shar, nemo_tarred])
def test_stated_lengths_need_no_audio_and_an_index_is_kept_until_a_manifest_changes(folder, s3, rows, write):
    data = write(folder, rows)
    if write is nemo_tarred:
        lengths = [soundfile.info(row["audio"]).duration for row in rows]
        write_rows(data, [row | {"duration": length} for row, length in zip(read_rows(data), lengths, strict=True)])
    url = s3.upload(folder)
    assert essentials(url) == essentials(folder)
    assert not s3.fetched(".tar")
    s3.reset()
    assert essentials(url) == essentials(folder)
    assert not s3.fetched((".tar", ".json", ".gz"))
    for path in folder.iterdir():
        path.unlink()
    write(folder, rows[::-1])
    assert [row[2] for row in essentials(s3.upload(folder, url))] == [row["text"] for row in rows[::-1]]


def test_patterns_list_a_folder_and_do_not_ask_for_each_file(folder, s3, rows):
    own = with_own_audio(folder, rows[:1])
    for number in range(100):
        write_rows(folder / f"{number}.jsonl", [own[0] | {"id": number, "duration": 1}])
    assert len(read(s3.upload(folder) + "/{0..99}.jsonl")) == 100
    assert len(s3.requests) < 150


def test_a_web_server_with_or_without_ranges(folder, s3, rows):
    own = with_own_audio(folder, rows)
    write_rows(folder / "m.jsonl", [row | {"audio": row["audio"].removeprefix(f"{folder}/")} for row in own])
    parquet(folder, rows)
    url = web_server(folder).url
    for name in ("files/m.jsonl", "whole/m.jsonl", "files/train.parquet", "whole/train.parquet"):
        assert_same_samples(read(f"{url}/{name}"), rows)
    (folder / "large.jsonl").write_bytes(b"\n" * (stores.LARGEST_READ + 1))
    command("list", f"{url}/whole/large.jsonl").refused("only whole files")


def test_a_web_server_with_nemo_tars_and_names_that_must_be_escaped(folder, s3, rows):
    manifest, url = nemo_tarred(folder, rows), web_server(folder).url
    for name in (manifest.name, "audio_{0..2}.tar"):
        assert_same_samples(found := read(f"{url}/files/{name}"), rows)
        assert [each.text for each in found] == [row["text"] for row in rows]
    (folder / "a b").mkdir()
    for name, row in zip(names := ["t#1.flac", "50%25.flac", "a@b.flac"], rows, strict=False):
        shutil.copy(row["audio"], folder / "a b" / name)
    write_rows(folder / "a b/m.jsonl", [{"audio": name} for name in names])
    assert_same_samples(read(f"{url}/files/a%20b/m.jsonl"), rows[:3])


def test_a_data_set_on_the_hub_by_name_subset_and_split(folder, s3, rows):
    for name, part in {"de/train": rows[:5], "de/test": rows[5:8], "fr/test": rows[8:]}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        dataset(part).to_parquet(folder / f"{name}-00000-of-00001.parquet")
    hub = web_server(folder)

    def ask(*arguments):
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": SECRET, "HF_HUB_OFFLINE": "0"}
        return finish(program("asr-train", "list", *arguments, env=variables))

    found = ask("hf://datasets/owner/name", "--subset", "de", "--split", "test").succeeded().out.splitlines()
    assert [(row["id"], row["duration"], row["text"]) for row in map(json.loads, found)] == essentials(
        folder, "--subset", "de", "--split", "test"
    )
    assert not [path for _, path, _ in hub.requests if "resolve" in path and "de/test" not in path]
    ask("hf://datasets/owner/other").refused("There is nothing at hf://datasets/owner/other")


def test_clips_in_and_across_blocks_through_a_small_cache(folder, s3, tmp_path, train_set, monkeypatch):
    monkeypatch.setattr(pieces, "BLOCK_BYTES", 100_000)
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.00025")
    command("pack", train_set, folder / "packed").succeeded()
    remote, local = read(s3.upload(folder) + "/packed"), read(train_set)
    assert {bool(pieces.block_id(each.audio)) for each in remote} == {True, False}
    for row in random.Random(0).choices(range(len(local)), k=60):
        pieces.piece_of(remote[row].audio, with_neighbours=row % 2).open().close()
        np.testing.assert_array_equal(load(remote[row].audio), load(local[row].audio))
        assert sum(each.stat().st_size for each in tmp_path.rglob("*.block")) <= 250_000
    with pytest.raises(UserError, match="larger than the cache"):
        load(remote[0].audio._replace(offset=0, size=400_000))


@pytest.mark.parametrize("seed", range(5))
def test_a_range_file_reads_as_a_file_does(seed):
    draw, fetches = random.Random(seed), []
    content = draw.randbytes(3_000_000)
    ours = stores.RangeFile(lambda start, size: fetches.append(size) or content[start : start + size], len(content))
    assert b"".join(iter(lambda: ours.read(8192), b"")) == content
    assert sum(fetches) == len(content)
    assert len(fetches) < 6
    theirs = io.BytesIO(content)
    for _ in range(200):
        place, size = draw.choice([theirs.tell(), draw.randrange(3_100_000)]), draw.choice([-1, 0, 9, 70_000])
        assert (ours.seek(place), ours.read(size), ours.tell()) == (
            theirs.seek(place),
            theirs.read(size),
            theirs.tell(),
        )


@pytest.mark.parametrize("seed", range(20))
def test_nodes_divide_every_step_whole_and_keep_to_their_blocks(seed):
    draw = np.random.default_rng(seed)
    nodes = tuple(draw.permutation([0, 1, *draw.integers(0, 2, seed % 3), 2]).tolist())
    blocks, costs = draw.integers(-40, 40, 4000), draw.integers(50, 150, 4000)
    if seed % 2:
        blocks = np.abs(blocks)
    owners, topology = Owners(blocks, costs, nodes), Topology(0, len(nodes), 1 + seed % 2, nodes)
    assert (owners.of(np.array([0, 99])) == NOBODY).all()
    fetched = np.bincount(owners.of(blocks[blocks != 0]), costs[blocks != 0]) / np.bincount(nodes)
    assert fetched.max() < 1.25 * fetched.min()
    for step in np.split(np.arange(4000), [0, 1, 3, 300])[:4]:
        parts = owners.partition(costs[step], blocks[step], topology)
        assert len(parts) == topology.micro_batches
        assert sorted(np.concatenate(parts)) == list(range(len(step)))
        for number, own in enumerate(blocks[step][part] for part in parts):
            assert (owners.of(own[own < 0]) == nodes[number % len(nodes)]).all()
    if seed % 2:
        loads = [costs[step][part].sum() for part in parts]
        assert max(loads) < 1.1 * np.mean(loads)


def packed(folder, rows):
    command("pack", write_rows(folder / "m.jsonl", rows), folder / "packed", "--shard-size", 5).succeeded()
    return folder / "packed"


def single_files(folder, rows):
    return write_rows(
        folder / "m.jsonl", [r | {"audio": r["audio"].removeprefix(f"{folder}/")} for r in with_own_audio(folder, rows)]
    )


LAYOUTS = {"packed": packed, "shar": shar, "parquet": parquet, "single_files": single_files}


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(LAYOUTS, "packed", "shar", "parquet"))
def test_a_run_from_a_store_has_the_weights_of_one_from_disk(tmp_path, folder, s3, rows, name):
    def stored(place, some_rows):
        data = LAYOUTS[name](place, some_rows)
        return data, s3.upload(place) + str(data).removeprefix(str(place))

    (tmp_path / "valid").mkdir()
    data, url = stored(folder, rows[:8])
    valid, valid_url = stored(tmp_path / "valid", rows[8:])
    from_disk = Run(tmp_path / "disk", data, f"data.valid={valid}", "train.max_epoch=3").train()
    run = from_disk.again(tmp_path / "store", f"data.train={url}", f"data.valid={valid_url}").train(fault="SIGTERM:4")
    run.train("data.num_workers=2")
    assert run.rows("train") == from_disk.rows("train")
    assert run.column("loss", "valid") == from_disk.column("loss", "valid")
    assert all(tensor.equal(from_disk.final()[key]) for key, tensor in run.final().items())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.fixture
def many_files(folder, s3):
    """With stated lengths, and more than the cache holds."""
    manifest = tone_corpus(folder, 60)
    write_rows(manifest, [r | {"duration": soundfile.info(folder / r["audio"]).duration} for r in read_rows(manifest)])
    return manifest, s3.upload(folder) + "/train.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize("workers", exhaustive_but([0, 2], 2))
def test_an_outage_in_mid_run_changes_nothing(tmp_path, s3, many_files, monkeypatch, workers):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.0004")
    from_disk = Run(tmp_path / "disk", many_files[0], "train.max_epoch=3").train()
    run, s3.delay = from_disk.again(tmp_path / "store", f"data.train={many_files[1]}"), 0.02
    job = run.start(f"data.num_workers={workers}")
    run.wait_for_step(3)
    s3.stop()
    try:
        deadline = time.monotonic() + 60
        while "Waiting for up to" not in (run.folder / "train.log").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        s3.start()
    assert "Reading works again" in job.wait().succeeded().err
    assert_identical(run, from_disk)


@pytest.mark.slow
def test_a_store_that_does_not_answer_cannot_keep_a_stopped_run_alive(tmp_path, s3, many_files, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.0004")
    run = Run(tmp_path / "run", many_files[1], f"data.valid={many_files[1]}", "train.max_epoch=1000")
    job = run.start()
    run.wait_for_step(3)
    s3.delay = 100
    time.sleep(1)
    os.kill(job.ranks[0].pid, signal.SIGTERM)
    said = job.wait(30).err
    assert "Stopped by SIGTERM" in said
    assert "data.valid has most or all of" in said  # though it was not read for the index


def test_indexing_waits_for_the_store(s3, many_files):
    s3.stop()
    process = program("asr-train", "check", many_files[1])
    warning = process.stderr.readline()
    s3.start()
    outcome = finish(process)
    assert "for the store" in warning
    assert "60 usable" in outcome.succeeded().out


@pytest.mark.slow
def test_a_resumed_run_fetches_only_what_is_left(tmp_path, s3, many_files):
    run = Run(tmp_path / "run", many_files[1], "train.accum_grad=1", "decoding.speech_detector=false")
    run.train("train.max_steps=8")  # without that setting, it would also listen to the first clips
    before = {path for path, _ in s3.fetched(".wav")}
    assert len(before) == sum(run.column("utterances")) < 60
    shutil.rmtree(tmp_path / "blocks")
    s3.reset()
    run.train("train.max_steps=null", "train.max_epoch=1")
    assert len(s3.fetched(".wav")) == 60 - len(before)
    assert before.isdisjoint(path for path, _ in s3.fetched(".wav"))


@pytest.mark.slow
def test_stated_lengths_are_checked_as_clips_are_read(tmp_path, s3, many_files):
    (manifest, url), rows = many_files, read_rows(many_files[0])
    rows[1]["duration"] += 0.05
    rows[2]["duration"] += 0.5
    s3.put(url, write_rows(manifest, rows).read_bytes())
    s3.remove(url.replace("train.jsonl", rows[3]["audio"]))
    run = Run(tmp_path / "run", url, "train.max_epoch=1", "data.retry_seconds=0.25")
    run.attempt().refused(rows[3]["id"], "may never have been there", "data.skip_missing=true")
    skipped = read_rows(run.train("data.skip_missing=true").folder / "skipped.jsonl")
    assert {row["id"]: row["reason"] for row in skipped} == {
        rows[2]["id"]: "false duration",
        rows[3]["id"]: "missing audio",
    }
    problems = json.loads(command("check", url, "--json").out)["problems"]
    assert [each["id"] for each in problems] == [rows[2]["id"], rows[3]["id"]]


def as_a_node(arguments, caches):
    os.environ["ASR_TRAIN_AUDIO_CACHE"] = f"{caches}/{os.environ['RANK']}"
    pieces.BLOCK_BYTES = 200_000
    train_main(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed", "parquet"])
def test_two_nodes_fetch_the_corpus_about_once_between_them(tmp_path, folder, s3, name):
    manifest = tone_corpus(tmp_path / "source", 160)
    if name == "packed":
        command("pack", manifest, folder / "packed").succeeded()
    else:
        clips = [(manifest.parent / row["audio"], row["text"]) for row in read_rows(manifest)]
        table = [
            {"audio": path.read_bytes(), "text": text, "duration": soundfile.info(path).duration}
            for path, text in clips
        ]
        pq.write_table(pa.Table.from_pylist(table), folder / "parquet", row_group_size=10)
    settings = ("train.max_epoch=1", "train.accum_grad=1", "data.step_seconds=30", "model.dropout=0")
    alone = Run(tmp_path / "alone", folder / name, *settings).train()
    run = alone.again(tmp_path / "nodes", f"data.train={s3.upload(folder)}/{name}")
    Job(as_a_node, run.settings, tmp_path / "nodes-caches", processes=2).wait().succeeded()
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)
    size = sum(path.stat().st_size for path in manifest.parent.glob("*.wav"))
    for node in "01":
        assert (
            0.35 < sum(each.stat().st_size for each in (tmp_path / "nodes-caches" / node).rglob("*.block")) / size < 0.7
        )


def test_a_cache_that_is_too_small_is_warned_of(tmp_path, folder, s3, train_set, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.0002")
    rows = [row | {"audio": str(train_set.parent / row["audio"])} for row in read_rows(train_set)]
    shar(folder, rows)
    said = Run(tmp_path / "run", s3.upload(folder), "data.step_seconds=1").train("train.max_epoch=3").last.err
    assert len(re.findall("fetched again and again", said)) == 1


def test_a_cache_of_under_three_windows_fetches_each_piece_once(s3, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.000021")
    draw, fetched = random.Random(0), []

    def piece(key):
        return pieces.Piece(key, 1000, lambda: fetched.append(key) or [bytes(1000)])

    steps = [[piece(8 * window + key) for key in draw.sample(range(8), 5)] for window in range(6) for _ in range(20)]
    for step in prefetched(steps, lambda each: each):
        time.sleep(0.01)  # a file's time is coarse
        for each in step:
            each.open().close()
    assert sorted(fetched) == list(range(48))
