"""One mapping of columns for every table: times, speakers, quotes, encodings, and the columns that have no role."""

import csv
import json
import math
import random
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import soundfile

from asr_train.core.errors import UserError
from asr_train.data.formats.hotwords import read_hotwords
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import command
from tests.support.listing import listed, read

LAYOUTS = ["audio,text", "file_name,text", "path,sentence", "audio_filepath,text", "source,target", "wav,txt"]


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 10 * 8000), 8000)
    return tmp_path


def spans(path, **options):
    return [(each.audio.start, each.audio.duration, each.text) for each in read(path, **options)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "times",
    [
        {"Start (s)": 1.5, "End (s)": 4},
        {"start": 1.5, "length": 2.5},
        {"beg": 1.5, "end": 4},
        {"tmin": 1.5, "tmax": 4},
        {"start": 1.5, "stop": 4},
        {"start": 1.5, "end": 4},
        {"start_ms": 1500, "end_ms": 4000},
        {"onset": 1.5, "offset": 4},
        {"offset": 1.5, "duration": 2.5},
        {"segment_start": "00:00:01,500", "segment_end": "0:04"},
        {"start_sample": 12_000, "end_sample": 32_000},
        {"Begin Time - msec": 1500, "Begin Time - ss.msec": "1,5", "Duration - msec": 2500},
    ],
)
def test_a_part_of_a_recording_under_any_usual_name(folder, layout, times):
    row = dict(zip(layout.split(","), ["talk.wav", "go"], strict=True)) | times
    assert spans(write_rows(folder / "m.jsonl", [row])) == [(1.5, 2.5, "go")]
    if "source" not in row:  # which only FunASR's JSON has
        pd.DataFrame([row]).to_csv(folder / "m.csv", index=False)
        assert spans(folder / "m.csv") == [(1.5, 2.5, "go")]
        pd.DataFrame([row]).to_parquet(folder / "m.parquet")
        assert spans(folder / "m.parquet") == [(1.5, 2.5, "go")]


def test_times_in_an_unknown_unit_name_the_column_and_the_setting(folder):
    (data := folder / "m.csv").write_text("audio,text,start_frame,end_frame\ntalk.wav,go,10,20\n")
    command("list", data).refused("start_frame", "--columns start=,end=")
    assert listed(data, "--columns", "start=,end=")[0]["duration"] == 10


def test_times_that_only_say_where_a_clip_was_cut_from(folder):
    rows = [
        {"audio_filepath": "talk.wav", "text": "go", "start_time": start, "end_time": start + 10} for start in (2, 70)
    ]
    outcome = command("list", write_rows(folder / "m.jsonl", rows)).succeeded()
    assert [(row["start"], row["duration"]) for row in map(json.loads, outcome.out.splitlines())] == [(0, 10)] * 2
    assert "already cut" in outcome.err


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_loses_a_speaker_a_language_or_another_column(folder, layout):
    row = dict(zip(layout.split(","), ["talk.wav", "go"], strict=True))
    data = write_rows(folder / "m.jsonl", [row | {"speaker": "ann", "language": "de", "Accent": "Swiss"}])
    (found,) = read(data)
    assert (found.speaker, found.language, found.other_columns) == ("ann", "de", {"accent": "Swiss"})


def test_other_columns_pass_through_every_tool_and_the_mapping_is_shown(tmp_path, trained, valid_set):
    rows = [
        {"path": str(valid_set.parent / row["audio"]), "sentence": row["text"], "accent": f"a{n}", "confidence": 0.5}
        for n, row in enumerate(read_rows(valid_set))
    ]
    data = write_rows(tmp_path / "m.jsonl", [row | {"file": "other.wav"} for row in rows])
    named = ("--columns", "audio=path")
    assert "Columns: audio=path, text=sentence. Kept without a role: accent," in command("check", data, *named).err
    command("pack", data, tmp_path / "packed", *named).succeeded()
    command("audit", trained.folder, data, "--clean", tmp_path / "clean.jsonl", "--max-score", 1, *named).succeeded()
    relisted = write_rows(tmp_path / "listed.jsonl", listed(data, *named))
    expected = [{"accent": row["accent"], "confidence": 0.5, "original_file": "other.wav"} for row in rows]
    for each in (relisted, tmp_path / "packed", tmp_path / "packed/data.list", tmp_path / "clean.jsonl"):
        assert sorted((row.other_columns for row in read(each)), key=str) == expected
    command("align", trained.folder, data, tmp_path / "cuts.jsonl", *named)
    cuts = read_rows(tmp_path / "cuts.jsonl")
    assert cuts
    assert {(cut["audio"], cut["accent"]) for cut in cuts} <= {(row["path"], row["accent"]) for row in rows}


def test_a_column_of_splits_keeps_test_rows_out_of_training(folder):
    (data := folder / "m.csv").write_text("audio,text,split\ntalk.wav,a,train\ntalk.wav,b,test\ntalk.wav,c,train\n")
    assert [[each.text for each in read(data, use=use)] for use in ("train", "test")] == [["a", "c"], ["b"]]
    command("list", data).refused("the splits test, train")
    assert len(listed(data, "--columns", "split=")) == 3


@pytest.mark.parametrize("seed", range(30))
def test_cells_come_back_as_pythons_csv_wrote_them(tmp_path, seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices('ab",;\n ', k=draw.randint(0, 9))).strip() for _ in range(12)]
    header = draw.sample(["path", "sentence", "speaker"], 3)
    rows = [{"path": f"{n}.wav", "sentence": text, "speaker": "ann"} for n, text in enumerate(texts)]
    with (tmp_path / "m.txt").open("w", newline="") as file:
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(file, header, delimiter=draw.choice("\t\t\t,;"), quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    assert [each.text for each in read(tmp_path / "m.txt")] == texts


def test_common_voice_keeps_its_quotes_and_a_spreadsheet_loses_its_own(tmp_path):
    sentences = ['"Go, now."', '"Open', 'shut"', 'a "b" c', '"she said ""zero"""']
    rows = "".join(f"x\t{n}.mp3\t{sentence}\n" for n, sentence in enumerate(sentences))
    (tmp_path / "m.tsv").write_text(f"client_id\tpath\tsentence\n{rows}")
    assert [each.text for each in read(tmp_path / "m.tsv")] == [*sentences[:4], 'she said "zero"']
    (tmp_path / "m.tsv").write_text(f"speaker\tpath\tsentence\n{rows}")
    assert read(tmp_path / "m.tsv")[0].text == "Go, now."


TEXT = "Déjà vu, naïve “señor”"
FILES = {
    "talk.srt": f"1\n00:00:01,000 --> 00:00:02,000\n{TEXT}\n",
    "talk.vtt": f"WEBVTT\n\n00:01.000 --> 00:02.000\n{TEXT}\n",
    "talk.txt": f"{TEXT}\n",
    "m.tsv": f"path\tsentence\ntalk.wav\t{TEXT}\n",
    "m.json": json.dumps([{"audio": "talk.wav", "text": TEXT}], ensure_ascii=False, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "windows-1252"])
@pytest.mark.parametrize("name", FILES)
def test_text_as_windows_saves_it(folder, name, encoding):
    mark = "\ufeff" * (encoding == "utf-16-be")
    (folder / name).write_text(mark + FILES[name], encoding, newline="\r\n")
    assert [each.text for each in read(folder / name)] == [TEXT]
    (folder / "hotwords").write_text(f"{mark}Déjà vu\n", encoding, newline="\r\n")
    assert read_hotwords(str(folder / "hotwords")) == ["Déjà vu"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
@pytest.mark.parametrize("shift", range(4))
def test_a_large_file_is_not_misread_where_its_sample_ends_within_a_character(tmp_path, encoding, shift):
    text = "x" * shift + "上😀" * 50_000
    (tmp_path / "m.tsv").write_text(f"path\tsentence\na.wav\t{text}\n", encoding)
    assert read(tmp_path / "m.tsv")[0].text == text


def test_two_hotwords_on_a_line_are_not_taken_for_one(tmp_path, trained, valid_set):
    (tmp_path / "words").write_text("Smith, Jo\n1,000 Islands\n")
    assert read_hotwords(str(tmp_path / "words")) == ["Smith, Jo", "1,000 Islands"]
    (tmp_path / "words").write_text("zero,one\n")
    command("transcribe", trained.folder, valid_set, "--hotwords", tmp_path / "words").refused("line 1", "a list")


def chat(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "Close the gate."}]


@pytest.mark.parametrize(
    ("row", "language", "prompt"),
    [
        ({"messages": chat("<audio>Write it."), "audios": ["talk.wav"]}, None, "Write it."),
        ({"query": "<audio>", "response": "Close the gate.", "audios": ["talk.wav"]}, None, None),
        ({"messages": chat([{"type": "audio", "audio": "talk.wav"}, {"type": "text", "text": "Go."}])}, None, "Go."),
        ({"audio": "talk.wav", "text": "language English<asr_text>Close the gate."}, "English", None),
        ({"audio": "talk.wav", "text": "language None<asr_text>Close the gate.", "prompt": ""}, None, None),
    ],
)
def test_the_rows_of_ms_swift_and_qwen3_asr(folder, row, language, prompt):
    (found,) = read(write_rows(folder / "m.jsonl", [row]))
    assert found[1:6] == ((str(folder / "talk.wav"), *found.audio[1:]), "Close the gate.", None, language, prompt)


REGIONS = [{"start": 1, "end": 3, "channel": 0}, {"start": 4, "end": 6.5, "channel": 0}]
SAID = ["Close the gate.", "Go home."]


def label_studio_task(audio):
    results = []
    for number, (region, text) in enumerate(zip(REGIONS, SAID, strict=True)):
        results.append({"id": f"r{number}", "type": "labels", "value": region | {"labels": ["Speech"]}})
        results.append({"id": f"r{number}", "type": "textarea", "value": region | {"text": [text]}})
    annotations = [{"result": results, "was_cancelled": False}, {"result": [], "was_cancelled": True}]
    return {"id": 1, "data": {"audio": audio}, "annotations": annotations}


@pytest.mark.parametrize("audio", ["/data/upload/3/0a1b2c3d-talk.wav", "/data/local-files/?d=talk.wav"])
def test_label_studios_three_exports(folder, audio):
    expected = [(1, 2, SAID[0]), (4, 2.5, SAID[1])]
    labels = [region | {"labels": ["Speech"]} for region in REGIONS]
    summary = {"audio": audio, "id": 1, "labels": labels, "transcription": SAID, "annotation_id": 4, "annotator": 1}
    (folder / "full.json").write_text(json.dumps([label_studio_task(audio)]))
    (folder / "min.json").write_text(json.dumps([summary], indent=2))
    cells = summary | {key: json.dumps(summary[key]) for key in ("labels", "transcription")}
    pd.DataFrame([cells]).to_csv(folder / "export.csv", index=False)
    for name in ("full.json", "min.json", "export.csv"):
        assert spans(folder / name) == expected
        assert {each.audio.path for each in read(folder / name)} == {str(folder / "talk.wav")}
    (folder / "min.json").write_text(json.dumps([summary | {"transcription": SAID[0]}]))
    command("list", folder / "min.json").refused("2 regions and 1 texts", "as JSON")
    (folder / "min.json").write_text(json.dumps([summary | {"labels": None}]))
    assert spans(folder / "min.json") == [(0, None, " ".join(SAID))]


def test_times_under_unknown_names_show_in_rows_that_share_their_audio(folder):
    (folder / "m.csv").write_text("audio,text,in,out\ntalk.wav,go,1,3\ntalk.wav,stop,4,6\n")
    assert "other words for the audio of an earlier one" in command("check", folder / "m.csv").err
    assert "other words" not in command("check", folder / "m.csv", "--columns", "start=in,end=out").err


def test_label_studio_keeps_a_comment_out_of_the_transcript(folder):
    areas = {"said": "hello", "comment": "noisy"}
    results = [{"from_name": name, "type": "textarea", "value": {"text": [text]}} for name, text in areas.items()]
    (folder / "m.json").write_text(json.dumps([{"data": {"audio": "talk.wav"}, "annotations": [{"result": results}]}]))
    command("list", folder / "m.json").refused("comment or in said", "--columns text=")
    assert spans(folder / "m.json", columns={"text": "said"}) == [(0, None, "hello")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("m.csv", "audio,annotation_id,start,end,text\ntalk.wav,7,1,3,go\n", [(1, 2, "go")]),
        ("m.csv", "audio,start_offset,end_offset,text\ntalk.wav,1,3,go\n", [(1, 2, "go")]),
        ("m.json", '{"audio_filepath":"talk.wav","offset":1,"duration":2,"end":8,"text":"go"}', [(1, 2, "go")]),
        ("m.json", '{"audio_filepath":"talk.wav","spk":["a"],"stop":true,"text":"go"}', [(0, None, "go")]),
        ("m.tsv", 'file_name\ttext\n"talk.wav"\t"go on"\n', [(0, None, "go on")]),
        ("m.tsv", 'audio\ttext\tspk\na.wav\t"go\nb.wav\ton"\tbob\n', [(0, None, '"go'), (0, None, 'on"')]),
        ("m.csv", "audio,text,split\na.wav,a,other\nb.wav,b,train\nc.wav,c,test\n", [(0, None, "b")]),
        ("train.csv", "audio,text,split\na.wav,a,dev\nb.wav,b,train\n", [(0, None, "a"), (0, None, "b")]),
        ("talk.txt", "Detected language: English\nA title\n[00:01.000 --> 00:03.000] go\n", [(1, 2, "go")]),
        ("talk.txt", "3.5 4.5 and 5.5", [(0, None, "3.5 4.5 and 5.5")]),
        ("talk.txt", "10:30", [(0, None, "10:30")]),
    ],
)
def test_files_that_resemble_something_else(folder, name, content, expected):
    (folder / name).write_text(content)
    assert spans(folder / name, use="train") == expected


def test_seconds_are_not_taken_for_speechbrains_samples_nor_a_gap_for_the_beginning(folder):
    (folder / "m.csv").write_text("id,wav,start,stop,text\nu,talk.wav,1.5,3.5,go\n")
    command("list", folder / "m.csv").refused("'start' must be a whole number")
    assert spans(folder / "m.csv", columns={"start": "start", "end": "stop"}) == [(1.5, 2, "go")]
    (folder / "m.csv").write_text("audio,start,end,text\ntalk.wav,,3.5,go\n")
    command("list", folder / "m.csv").refused("line 2", "'start' is empty")


CHAT = {"messages": [{"role": "user", "content": "<audio>"}, {"role": "assistant", "content": "go"}], "audios": ["a"]}
WHOLE = {
    "m.tsv": 'audio\ttext\tstart_ms\tend_ms\tchannel\ntalk.wav\t"a\n""b"""\t10\t900\tA\ntalk.wav\t"c\t1000\t2000\t0\n',
    "m.csv": 'A title\naudio;text;Start (s);End (s);split\ntalk.wav;"a;b";0:01,5;3;train\ntalk.wav;c;4;5;train\n',
    "chat.jsonl": json.dumps(CHAT),
    "segments.jsonl": json.dumps({"audio": "talk.wav", "segments": [{"start": 1, "end": 2, "text": "go"}]}),
    "studio.json": json.dumps([label_studio_task("talk.wav")]),
}
JUNK = ['"', "\t", "\n", ";", ":", "-", "1e999", "nan", "[", "{}", "[]", "null", "true", '\t"' * 2000, "[" * 5000]


def with_another_value(value, draw):
    """The same JSON with one value, at any depth, of another kind."""
    if not value or not isinstance(value, dict | list) or draw.random() < 0.15:
        return draw.choice([None, True, -1, 1e308, "", "x", [], [[]], [None], {}, {"a": []}])
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_another_value(value[key], draw)
    return value


@pytest.mark.parametrize("name", WHOLE)
def test_a_damaged_table_ends_quickly_in_rows_or_a_clear_error(folder, name):
    path, draw, whole = folder / name, random.Random(name), WHOLE[name]
    path.write_text(whole)
    assert read(path)
    tracemalloc.start()
    started = time.process_time()
    for _ in range(300):
        place = draw.randrange(len(whole))
        path.write_text(whole[:place] + draw.choice(JUNK) + whole[place + draw.randint(0, 6) :])
        if "json" in name and draw.random() < 0.7:
            path.write_text(json.dumps(with_another_value(json.loads(whole), draw)))
        try:
            for each in read(path):
                assert 0 <= each.audio.start < math.inf
                assert 0 <= (each.audio.duration or 0) < math.inf
        except UserError as error:
            assert name in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert time.process_time() - started < 20
    assert peak < 100e6


@pytest.mark.parametrize("folders", ["", "/data/upload/1/"])
def test_a_name_too_long_for_a_file_and_audio_in_place_of_a_name(folder, folders):
    (folder / "m.json").write_text(json.dumps([label_studio_task(folders + "A" * 300), label_studio_task("talk.wav")]))
    assert "2 usable utterances, 2 unusable" in command("check", folder / "m.json").out
    (folder / "m.json").write_text(json.dumps([label_studio_task("data:audio/wav;base64," + "Ukl/" * 9000)]))
    command("check", folder / "m.json").refused("too many for a path")
