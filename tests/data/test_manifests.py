"""Every manifest format, as people save it."""

import gzip
import random
import re
import shutil
import time
from itertools import chain

import numpy as np
import pytest
import soundfile

from asr_train.audio.reading import load
from asr_train.core.errors import UserError
from asr_train.data.formats import text_files
from tests.support.corpora import speak, write_rows
from tests.support.formats import BINARY, WRITERS
from tests.support.harness import Run, command
from tests.support.listing import listed, read
from tests.support.marks import exhaustive_but


def essentials(path):
    return [(row["id"], row["duration"], row["text"]) for row in listed(path)]


@pytest.fixture(scope="module")
def expected(rows):
    return [(row["id"], soundfile.info(row["audio"]).duration, row["text"]) for row in rows]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("reference")
    return Run(folder / "run", write_rows(folder / "train.jsonl", rows)).train("train.max_epoch=2")


@pytest.mark.parametrize("name", WRITERS)
def test_one_corpus_in_every_format_gives_the_same_texts_and_samples(tmp_path, rows, expected, name):
    data = WRITERS[name](tmp_path, rows)
    assert essentials(data) == expected
    relisted = write_rows(tmp_path / "listed", listed(data))
    for utterance, row in zip(read(data) + read(relisted), rows * 2, strict=True):
        np.testing.assert_array_equal(load(utterance.audio), soundfile.read(row["audio"], dtype="float32")[0])


@pytest.mark.parametrize("name", exhaustive_but(WRITERS, "kaldi", "wenet_shards", "shar", "parquet", "saved_dataset"))
@pytest.mark.slow
def test_one_corpus_in_every_format_gives_the_same_run(tmp_path, rows, reference, name):
    assert Run(tmp_path / "run", WRITERS[name](tmp_path, rows)).train("train.max_epoch=2").rows() == reference.rows()


def test_packed_and_listed_data_give_the_same_run(tmp_path, rows, reference):
    command("pack", write_rows(tmp_path / "train.jsonl", rows), tmp_path / "shards", "--shard-size", 5).succeeded()
    for number, data in enumerate((tmp_path / "shards", write_rows(tmp_path / "listed", listed(tmp_path / "shards")))):
        assert Run(tmp_path / f"run{number}", data).train("train.max_epoch=2").rows() == reference.rows()


@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n\n"])
@pytest.mark.parametrize("name", sorted(set(WRITERS) - BINARY))
def test_a_bom_other_line_ends_and_blank_lines_change_nothing(tmp_path, rows, expected, name, line_end):
    data = WRITERS[name](tmp_path, rows)
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.suffix not in (".flac", ".tar", ".gz", ".ark"):
            path.write_bytes(("\ufeff" + path.read_text().replace("\n", line_end)).encode())
    assert essentials(data) == expected


@pytest.mark.parametrize(
    "content",
    [
        'file_name,text\n007.wav,NA\nb.wav,"x, ""y"";\nz"\n',
        'File Name;TEXT\n007.wav;NA\n;\n\nb.wav;"x, ""y"";\nz"\n;\n',
        'Recordings, March\n\nsep=,\n"file_name","text",\n"007.wav","NA",\n"b.wav", "x, ""y"";\nz",\n',
        '\tfile_name\ttext\n\t007.wav\tNA\n\tb.wav\t"x, ""y"";\nz"\n',
        'file_name,text\n007.wav,NA\nfile_name,text\nb.wav,"x, ""y"";\nz"',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "Metadata.CSV").write_text(content)
    assert [(each.id, each.text) for each in read(tmp_path)] == [("007", "NA"), ("b", 'x, "y";\nz')]


def test_any_text_survives_each_format(tmp_path, rows):
    draw = random.Random(0)
    alphabet = "ab'\",;|\\{}[]#=你\u2028\x85\x0c\u200d "
    texts = ["x" + "".join(draw.choices(alphabet, k=draw.randint(0, 60))) + "y" for _ in rows]
    for name in sorted(set(WRITERS) - {"commonvoice", "lhotse", "ljspeech"}):
        (tmp_path / name).mkdir()
        data = WRITERS[name](tmp_path / name, [row | {"text": text} for row, text in zip(rows, texts, strict=True)])
        assert [each.text for each in read(data)] == texts, name


def test_damaged_files_never_crash_a_reader(tmp_path, rows):
    draw, refused = random.Random(0), 0
    for name in sorted(set(WRITERS) - {"librispeech", "shar"}):
        (tmp_path / name).mkdir()
        data = WRITERS[name](tmp_path / name, rows[:6])
        file = next(chain(data.glob("segments"), data.glob("*.arrow"))) if data.is_dir() else data
        clean = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        # A path that was cut within the test's own folder would name one of those above it.
        spared = {n for each in re.finditer(re.escape(bytes(tmp_path / name)), clean) for n in range(*each.span())}
        places = [place for place in range(len(clean)) if place not in spared]
        for _ in range(100):
            place = draw.choice(places)
            junk = draw.choice([b"", b'"', b"\n", b"[]", b"-1", b"\xff", b",", b"null"])
            file.write_bytes(clean[:place] + junk + clean[place + draw.randint(0, 12) :])
            try:
                read(data)
            except UserError as error:
                refused += 1
                assert str(tmp_path / name) in str(error)
    assert refused > 300


def test_an_unclosed_quote_in_common_voice_hides_no_row(tmp_path):
    (tmp_path / "train.tsv").write_text('path\tsentence\na.mp3\t"Open\nb.mp3\tshut" now\nc.mp3\t"Both"\n')
    assert [each.text for each in read(tmp_path / "train.tsv")] == ['"Open', 'shut" now', '"Both"']


GOOD = b'{"id": "a", "audio": "a.wav", "text": "x"}\n\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + b'{"id": "b", "audio": "b.wav"', "line 3: broken JSON"),
        (GOOD + b"[1]", "line 3: expected a JSON object"),
        (GOOD + b'{"id": "b"}', "line 3: 'audio' is missing"),
        (GOOD + b'{"audio": "b", "text": ["x"]}', "line 3: 'text' must be text"),
        (GOOD + b'{"audio": "b", "text": "x", "text": "y"}', "line 3: duplicate key"),
        (GOOD + b'{"audio": "b", "start": -1}', "line 3: 'start' must be a number"),
        (GOOD + b'{"audio": "b", "duration": "1,500"}', "line 3: 'duration' must be a number"),
        (GOOD + '{"audio": "b", "text": "привет"}'.encode("cp1251"), "neither UTF-8, UTF-16 nor Western"),
        (GOOD + '{"audio": "é", "text": "'.encode() + b'\xe9"}', "neither UTF-8, UTF-16 nor Western"),
        (GOOD * 9000 + b'{"audio": "b", "text": "\xe9"}', "line 18001: this is not UTF-8"),
        (GOOD.decode().encode("utf-16-le"), "line 1: this is not UTF-8"),
        (GOOD + b'{"audio": "https://user:secret@host/a.wav?token=secret"}', "line 3: https://host/a.wav is a URL"),
        (GOOD + b'{"a":' * 100_000, "line 3: the JSON is nested more than 32 deep"),
        (gzip.compress(GOOD + b"x" * (8 * text_files.MAX_LINE_CHARACTERS)), "line 3: the line is longer than"),
        (gzip.compress(GOOD * 9)[:-12], "the file is damaged"),
        (b"file_name,text\na.wav,one, two\n", "line 2: the row has 3 cells"),
        (b'file_name,text\na.wav,"one\nb.wav,two\n', "line 2: broken quoting"),
        (b"file_name,text,sentence\na.wav,one,two\n", "the text could be in text or in sentence"),
        (b'{"where": "a.wav"}', "no known format: its first keys are where"),
        (b"id,audio,text,sentence\na,a.wav,one,two\n", "the text could be in text or in sentence"),
        (b"audio,text,start\n\na.wav,one,soon\n", "line 3: 'start' must be a number"),
        (b"a.wav|one|one\nb.wav|two|two\nc.wav|three\n", "line 3: the row has 2 cells"),
        (b"/root\na.wav\t16000\nb.wav\n", "line 3: expected a path, a tab"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89HDF\r\n", "it is an HDF5 file"),
        (b"\n", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_quickly_with_its_line(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content)
    started = time.process_time()
    assert "secret" not in command("list", tmp_path / "data").refused(tmp_path / "data", message).err
    assert time.process_time() - started < 2


def test_commands_run_only_when_allowed(tmp_path, rows):
    (tmp_path / "wav.scp").write_text(f"a touch {tmp_path}/ran; cat '{rows[0]['audio']}' |\n")
    (tmp_path / "text").write_text("a\n")
    command("list", tmp_path).refused("wav.scp, line 1", "data.allow_commands=true", "--allow-commands")
    assert not (tmp_path / "ran").exists()
    (row,) = listed(tmp_path, "--allow-commands")
    assert (row["duration"], row["text"]) == (soundfile.info(rows[0]["audio"]).duration, "")
    Run(tmp_path / "run", tmp_path).train("data.allow_commands=true", "train.max_steps=1").attempt().refused("allow")


def test_a_kaldi_transcript_without_audio_is_refused(tmp_path, rows):
    data = WRITERS["kaldi"](tmp_path, rows)
    (data / "text").write_text("stray words\n")
    command("list", data).refused("text, line 1: 'stray' has no audio")


def test_finding_audio(tmp_path, monkeypatch):
    for folder in ("lists", "work", "new/one", "new/two"):
        (tmp_path / folder).mkdir(parents=True)
    for path in ("work/a.wav", "new/one/a.wav", "new/two/a.wav", "new/b.wav"):
        soundfile.write(tmp_path / path, speak("a"), 16000)
    monkeypatch.chdir(tmp_path / "work")
    data = write_rows(tmp_path / "lists" / "m.jsonl", [{"audio": "a.wav", "text": "a"}])
    assert listed(data)[0]["audio"] == str(tmp_path / "work/a.wav")
    monkeypatch.chdir(tmp_path / "new/one")
    assert listed(data)[0]["audio"] == str(tmp_path / "new/one/a.wav")
    shutil.copy("a.wav", data.parent)
    command("check", data).refused("could be", "--audio-root")

    write_rows(data, [{"audio": path} for path in ("/old/set/one/a.wav", "/old/set/one/b.wav", "D:\\set\\two\\a.wav")])
    found = read(data, audio_root=str(tmp_path / "new"))
    assert [each.audio.path for each in found] == [
        str(tmp_path / "new" / p) for p in ("one/a.wav", "one/b.wav", "two/a.wav")
    ]
    assert len({each.id for each in found}) == 3


def test_the_format_can_be_overridden(tmp_path):
    data = write_rows(tmp_path / "m", [{"audio_filepath": "a.wav", "text": "one", "source": "b.wav", "target": "two"}])
    assert [read(data, format=name)[0].text for name in (None, "funasr")] == ["one", "two"]
