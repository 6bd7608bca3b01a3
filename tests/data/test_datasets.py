"""Hugging Face data sets, as `datasets` and pyarrow write them."""

import io
import json
import random
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from asr_train.audio.reading import load
from asr_train.core.errors import UserError
from asr_train.data.formats import arrow_tables
from asr_train.storage import block_cache
from tests.support.corpora import write_rows
from tests.support.formats import dataset, parquet
from tests.support.harness import Run, assert_identical, command, finish, program
from tests.support.listing import listed, read


def texts(path, **options):
    return [each.text for each in read(path, **options)]


def texts_of(rows):
    return [row["text"] for row in rows]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Six compressed row groups of 0.6 MB, too large to be decoded for each clip; and the samples of their clips."""
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE", str(tmp_path / "blocks"))
    clips, rows = np.random.default_rng(0).uniform(-1, 1, (36, 25_000)).astype(np.float32), []
    for clip in clips:
        soundfile.write(encoded := io.BytesIO(), clip, 16000, "FLOAT", format="WAV")
        rows.append({"audio": {"bytes": encoded.getvalue(), "path": None}, "text": "ab"})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "large.parquet", row_group_size=6, compression="snappy")
    return tmp_path / "large.parquet", clips


def test_the_cache_stays_within_its_bound_and_each_clip_is_its_own(tmp_path, large, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_AUDIO_CACHE_GB", "0.002")
    (path, clips), sizes = large, set()
    utterances, order = read(path), random.Random(0).choices(range(36), k=150)
    for row in order:
        np.testing.assert_array_equal(load(utterances[row].audio), clips[row])
        sizes.add(sum(each.stat().st_size for each in tmp_path.rglob("*.block")))
    assert 1e6 < max(sizes) <= 2e6
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(load, [utterances[row].audio for row in order])), clips[order])
    block_cache.leave()
    assert not list(tmp_path.rglob("*.block"))


@pytest.mark.slow
def test_training_resumes_exactly_with_workers_and_leaves_no_copy(tmp_path, large):
    path, _ = large
    command("check", path)
    assert not list(tmp_path.rglob("*.block"))
    block_cache.leave()
    whole = Run(tmp_path / "whole", path, "train.max_steps=12").train()
    resumed = whole.again(tmp_path / "resumed").train("train.max_steps=5")
    assert_identical(resumed.train("data.num_workers=2"), whole)
    assert list(tmp_path.rglob("*.block"))  # forked ranks run no exit handlers
    finish(program("asr-train", "pack", path, tmp_path / "packed")).succeeded()
    assert not list(tmp_path.rglob("*.block"))
    assert [load(each.audio).tolist() for each in read(tmp_path / "packed")] == large[1].tolist()


def test_a_damaged_row_group_costs_only_its_own_rows(large):
    path, _ = large
    content, start = bytearray(path.read_bytes()), read(path)[6].audio.offset
    content[start : start + 64] = bytes(64)
    path.write_bytes(content)
    problems = json.loads(command("check", path, "--json", "--quick").out)["problems"]
    assert [each["id"] for each in problems] == [f"large-{number}" for number in range(7, 13)]


def test_a_row_group_past_the_limit_is_refused(large, monkeypatch):
    monkeypatch.setattr(arrow_tables, "MAX_GROUP_BYTES", 500_000)
    command("list", large[0]).refused("row group 0", "row_group_size")


def test_each_use_takes_its_split_of_a_saved_data_set(tmp_path, rows, trained):
    parts = {"train": rows[:7], "validation": rows[7:9], "test": rows[9:]}
    datasets.DatasetDict({name: dataset(part) for name, part in parts.items()}).save_to_disk(data := tmp_path / "set")
    datasets.load_from_disk(data)["train"].filter(lambda _: False)  # which leaves its own Arrow file there
    command("list", data).refused("test, train, validation", "--split")
    command("list", data, "--split", "tset").refused("Did you mean 'test'")
    assert texts_of(listed(data, "--split", "test")) == texts(data / "test") == texts_of(rows[9:])
    for _ in range(2):
        said = (
            Run(tmp_path / "run", data, f"data.valid={data}", "resume=never")
            .attempt("train.max_steps=1")
            .succeeded()
            .err
        )
        assert all(each in said for each in ("set: 7 utterances", "set: 2 utterances", "the split 'validation'"))
        shutil.rmtree(tmp_path / "run")
    assert json.loads(command("evaluate", trained.folder, data, "--json").succeeded().out)["utterances"] == 3
    both = f"[{{path:{data},split:train}},{{path:{data},split:test}}]"
    assert "set/test: 3 utterances" in Run(tmp_path / "run", both).train("train.max_steps=1").last.err


CARD = """---
configs:
- config_name: clean
  data_files:
  - {split: train.100, path: ["a/x*", "b/**/y.parquet"]}
  - {split: test, path: a/z.parquet}
- {config_name: other, data_files: "c/*"}
---
"""


@pytest.mark.parametrize(
    ("names", "choice"),
    [
        (
            [
                "data/train-00000-of-00002.parquet",
                "data/train-00001-of-00002.parquet",
                "data/test-00000-of-00001.parquet",
            ],
            {},
        ),
        (["de/train/0000.parquet", "de/train/0001.parquet", "fr/train/0000.parquet"], {"subset": "de"}),
        (["my_train_1.parquet", "my_train_2.parquet", "my_dev.parquet"], {}),
        (["a/x.parquet", "b/c/y.parquet", "a/z.parquet"], {"subset": "clean", "split": "train.100"}),
    ],
)
def test_a_repository_gives_the_rows_that_datasets_loads(tmp_path, rows, names, choice):
    for number, name in enumerate(names):
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        dataset(rows[4 * number : 4 * number + 4]).to_parquet(path)
    (tmp_path / "repository/README.md").write_text(CARD if "split" in choice else "# Tones")
    assert texts(tmp_path / "repository", use="train", **choice) == texts_of(rows[:8])
    if choice != {"subset": "de"}:  # as the Hub converts a data set, which `datasets` reads only with a card
        arguments = {"split": choice.get("split", "train"), "cache_dir": tmp_path / "cache", "streaming": True}
        theirs = datasets.load_dataset(str(tmp_path / "repository"), choice.get("subset"), **arguments)
        assert [row["sentence"] for row in theirs] == texts_of(rows[:8])


def test_a_download_that_stopped_is_refused_unless_its_files_are_named(tmp_path, rows):
    for number in range(2):
        dataset(rows[4 * number : 4 * number + 4]).to_parquet(tmp_path / f"train-0000{number}-of-00003.parquet")
    command("list", tmp_path).refused("2 of the 3 files", "{00000..")
    assert texts(tmp_path / "train-{00000..00001}-of-00003.parquet") == texts_of(rows[:8])
    command("list", tmp_path / "train-{00000..00002}-of-00003.parquet").refused("train-00002-of")
    command("list", tmp_path / "train-{0..99999999999999}.parquet").refused("from 1 to 1,000,000")


def test_columns_as_public_data_sets_have_them(tmp_path, rows):
    data = dataset(rows[:3]).rename_columns({"audio": "Speech", "sentence": "raw_text"})
    added = {"normalized_text": list("xyz"), "id": [7, 7, 8], "begin_time": [90.0] * 3, "language": [1, 0, 1]}
    for name, values in added.items():
        data = data.add_column(name, values)
    data.cast_column("language", datasets.ClassLabel(names=["en", "de"])).to_parquet(path := tmp_path / "a.parquet")
    command("list", path).refused("raw_text or in normalized_text", "--columns text=NAME")
    command("list", path, "--columns", "text=raw").refused("no column 'raw'")
    found = listed(path, "--columns", "text=normalized_text")
    assert [(row["id"], row["text"], row["language"], row["start"]) for row in found] == [
        ("7", "x", "de", 0),
        ("7-a-2", "y", "en", 0),
        ("8", "z", "de", 0),
    ]
    assert texts_of(listed(path, "--columns", "text=raw_text,audio=speech")) == texts_of(rows[:3])


@pytest.mark.parametrize("write", [pq.write_table, pa.ipc.new_file, pa.ipc.new_stream])
def test_rows_with_bytes_and_rows_with_paths_may_be_mixed(tmp_path, rows, write):
    table = pa.concat_tables([dataset(rows[:2]).data.table, dataset(rows[2:4], embedded=False).data.table])
    if write is pq.write_table:
        write(table, tmp_path / "a")
    else:
        with write(tmp_path / "a", table.schema) as writer:
            writer.write(table.combine_chunks())
    for utterance, row in zip(read(tmp_path / "a"), rows[:4], strict=True):
        np.testing.assert_array_equal(load(utterance.audio), soundfile.read(row["audio"], dtype="float32")[0])


def test_tables_whose_audio_cannot_be_read_in_place_say_what_to_do(tmp_path, rows):
    pq.write_table(pa.table({"audio": [{"array": [0.0]}], "text": ["a"]}), tmp_path / "a")
    with pytest.raises(UserError, match="no column sampling_rate"):
        read(tmp_path / "a")
    table = dataset(rows).data.table
    with pa.ipc.new_file(tmp_path / "b", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    with pytest.raises(UserError, match="is compressed"):
        read(tmp_path / "b")


def test_parquet_serves_as_the_reference_of_a_score(tmp_path, rows):
    heard = write_rows(tmp_path / "heard.jsonl", [{"id": row["id"], "text": row["text"]} for row in rows])
    assert json.loads(command("score", parquet(tmp_path, rows), heard, "--json").succeeded().out)["wer"] == 0


def test_a_lone_split_that_is_named_for_another_use_is_warned_of(tmp_path, rows, trained):
    (data := tmp_path / "set").mkdir()
    dataset(rows).to_parquet(data / "train-00000-of-00001.parquet")
    assert "only the split" not in command("list", data).err
    assert "only the split 'train', which is now used for scoring" in command("evaluate", trained.folder, data).err
    assert "only the split" not in command("evaluate", trained.folder, data, "--split", "train").succeeded().err
    assert "which is now used for scoring" in command("score", data, data).succeeded().err
    assert "only the split" not in command("ngram", data, tmp_path / "lm.arpa").succeeded().err
    (data / "train-00000-of-00001.parquet").rename(data / "0.parquet")
    assert "only the split" not in command("evaluate", trained.folder, data).succeeded().err
    assert texts(data, split="train") == texts_of(rows)


def test_files_of_other_names_do_not_join_the_training_split(tmp_path, rows):
    for number, name in enumerate(("train", "testing", "other_1", "other_2")):
        dataset(rows[number : number + 1]).to_parquet(tmp_path / f"{name}.parquet")
    found = [texts(tmp_path, **choice) for choice in ({"use": "train"}, {"use": "test"}, {"split": "other"})]
    assert found == [texts_of(rows[:1]), texts_of(rows[1:2]), texts_of(rows[2:4])]
    heard = write_rows(tmp_path / "heard.jsonl", [{"id": row["id"], "text": row["text"]} for row in rows[2:4]])
    assert json.loads(command("score", tmp_path, heard, "--split", "other", "--json").succeeded().out)["wer"] == 0
    assert "of 1 sentences" in command("ngram", tmp_path, tmp_path / "lm.arpa").succeeded().out
    card = "configs:\n- {config_name: a, data_files: train*}\n- {config_name: b, data_files: other*, default: true}"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    assert texts(tmp_path) == texts_of(rows[2:4])


def test_times_select_a_segment_of_audio_that_is_only_referred_to(tmp_path, rows):
    dataset(rows[:1], embedded=False).add_column("start", [0.1]).add_column("end", [0.3]).to_parquet(tmp_path / "a")
    assert [(row["start"], row["duration"]) for row in listed(tmp_path / "a")] == [(0.1, 0.2)]


@pytest.mark.parametrize(
    ("kind", "codec", "suffix"), [("OGG", "VORBIS", ".ogg"), ("OGG", "OPUS", ".opus"), ("MP3", None, ".mp3")]
)
def test_compressed_clips_in_a_table_are_packed_unchanged(tmp_path, rows, kind, codec, suffix):
    soundfile.write(encoded := io.BytesIO(), soundfile.read(rows[0]["audio"])[0], 16000, codec, format=kind)
    pq.write_table(pa.table({"audio": [encoded.getvalue()], "id": ["a"], "text": ["ab"]}), tmp_path / "a")
    command("pack", tmp_path / "a", tmp_path / "packed").succeeded()
    with tarfile.open(tmp_path / "packed/shard-000000.tar") as tar:
        assert tar.extractfile(f"a{suffix}").read() == encoded.getvalue()


def loaded_by_datasets(cache, path, **options):
    """The name of each training row's audio file, with its text."""
    loaded = datasets.load_dataset(str(path), split="train", cache_dir=cache, streaming=True, **options)
    rows = [row for _, row in loaded._ex_iterable]  # as the builder gives them, since more would need torchcodec
    paths = [row["audio"]["path"] if isinstance(row["audio"], dict) else row["audio"] for row in rows]
    return sorted((Path(path).name, row["sentence"]) for path, row in zip(paths, rows, strict=True))


def read_by_us(folder):
    return sorted((f"{each.id}.flac", each.text) for each in read(folder, use="train"))


@pytest.mark.parametrize("pattern", ["data/*.parquet", "data/**/*.parquet", "data/**", "*/?.parquet", "data/[a]*"])
def test_a_cards_pattern_takes_the_files_that_datasets_takes(tmp_path, rows, pattern):
    (folder := tmp_path / "set").joinpath("data/test").mkdir(parents=True)
    dataset(rows[:2]).to_parquet(folder / "data/a.parquet")
    dataset(rows[2:4]).to_parquet(folder / "data/test/b.parquet")
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: '{pattern}'\n---\n")
    assert read_by_us(folder) == loaded_by_datasets(tmp_path / "cache", folder)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("places", [[""], ["train", "test"], ["data/train/ann", "data/train/bob"], ["ann", "bob"]])
def test_an_audio_folder_gives_the_rows_that_datasets_loads(tmp_path, rows, places, suffix):
    for number, place in enumerate(places):
        (folder := tmp_path / "set" / place).joinpath("clips").mkdir(parents=True)
        own = rows[3 * number :][:3]
        names = [f"clips/{row['id'].removeprefix('train')}.flac" for row in own]  # `datasets` would see a split in it
        for name, row in zip(names, own, strict=True):
            shutil.copy(row["audio"], folder / name)
        frame = pd.DataFrame({"file_name": names, "sentence": texts_of(own)})
        options = {"jsonl": {"orient": "records", "lines": True}}.get(suffix, {"index": False})
        getattr(frame, f"to_{suffix.removesuffix('l')}")(folder / f"metadata.{suffix}", **options)
    assert read_by_us(tmp_path / "set") == loaded_by_datasets(
        tmp_path / "cache", "audiofolder", data_dir=tmp_path / "set"
    )
    assert all(Path(each.audio.path).is_file() for each in read(tmp_path / "set", use="train"))


def test_a_data_set_that_has_lost_a_part_is_refused(tmp_path, rows):
    for number in (0, 2):
        dataset(rows[number : number + 2]).to_parquet(tmp_path / f"{number:04d}.parquet")
    command("list", tmp_path).refused("lacks the file that comes before 0002.parquet")
    (tmp_path / "0002.parquet").rename(tmp_path / "0001.parquet")
    card = "---\nconfigs:\n- data_files: {}\ndataset_info:\n  splits:\n  - {{name: train, num_examples: {}}}\n---\n"
    (tmp_path / "README.md").write_text(card.format("'*.parquet'", 5))
    command("list", tmp_path).refused("4 of the 5 rows")
    (tmp_path / "README.md").write_text(card.format("[0000.parquet, more.parquet]", 2))
    command("list", tmp_path).refused("no file for more.parquet")
    (tmp_path / "README.md").write_text(card.format("'*.parquet'", 4))
    assert len(listed(tmp_path)) == 4


@pytest.mark.parametrize("is_nested", [True, False])
def test_parquet_with_lists_of_samples_and_speakers_that_are_floats(tmp_path, rows, is_nested):
    clips = [soundfile.read(row["audio"], dtype="float32")[0] for row in rows[:3]]
    audio = {"audio": clips, "sampling_rate": [16000] * 3}
    if is_nested:
        audio = {"audio": [{"array": clip, "sampling_rate": 16000} for clip in clips]}
    others = {"text": texts_of(rows[:3]), "speaker_id": [7, None, 8], "day": pd.to_datetime(["2020-01-02"] * 3)}
    pd.DataFrame(audio | others).to_parquet(tmp_path / "a.parquet", row_group_size=2)
    found = read(write_rows(tmp_path / "listed.jsonl", listed(tmp_path / "a.parquet")))
    assert [each.speaker for each in found] == ["7", None, "8"]
    assert found[0].other_columns["day"].startswith("2020-01-02")
    for utterance, clip in zip(found, clips, strict=True):
        np.testing.assert_array_equal(load(utterance.audio), clip)
