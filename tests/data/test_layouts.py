"""Lhotse's and NeMo's packed forms, everyday layouts, and the fields that change what a row means."""

import shutil
import tarfile

import lhotse
import numpy as np
import pytest
import soundfile

from asr_train.audio.reading import load
from tests.support.corpora import read_rows, speak, write_rows
from tests.support.formats import WRITERS, cut_set
from tests.support.harness import Run, command
from tests.support.listing import listed, read


def test_perturbed_lhotse_cuts_sound_as_lhotse_plays_them(tmp_path, rows):
    longest = max(rows, key=lambda row: len(row["text"]))
    cut = cut_set([longest])[0].perturb_speed(1.1).perturb_volume(0.5).truncate(offset=0.2, duration=0.5)
    lhotse.CutSet.from_cuts([cut.drop_supervisions()]).to_file(data := tmp_path / "cuts.jsonl")
    command("pack", data, tmp_path / "packed").succeeded()
    for each in (data, write_rows(tmp_path / "listed", listed(data)), tmp_path / "packed"):
        assert listed(each)[0]["duration"] == 0.5
        np.testing.assert_allclose(load(read(each)[0].audio)[99:-99], cut.load_audio()[0, 99:-99], atol=5e-3)


def test_lhotse_cuts_that_would_sound_different_are_refused(tmp_path, rows):
    cuts = cut_set(rows[:2])
    mixed = lhotse.CutSet.from_cuts([cuts[0].mix(cuts[1], snr=10)])
    for changed, message in ((cuts.perturb_tempo(1.1), "the transform Tempo"), (mixed, "MixedCut")):
        changed.to_file(tmp_path / "changed.jsonl")
        command("list", tmp_path / "changed.jsonl").refused(message, "save_audios")


def test_shar_gives_each_supervision_its_part_of_the_cut(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([speak("abcdabcd"), speak("dcbadcba")], 1), 16000)
    cut = lhotse.Recording.from_file(tmp_path / "a.flac").to_cut().truncate(offset=0.1, duration=1.0)
    cut.supervisions = [lhotse.SupervisionSegment(f"s{n}", "a", 0.4 * n, 0.5, channel=n, text="x") for n in range(2)]
    (shar := tmp_path / "shar").mkdir()
    lhotse.CutSet.from_cuts([cut]).to_shar(shar, {"recording": "flac"})
    (theirs,) = lhotse.CutSet.from_shar(in_dir=shar)
    for number, utterance in enumerate(read(shar)):
        np.testing.assert_array_equal(load(utterance.audio), theirs.load_audio()[number, 6400 * number :][:8000])
    assert number == 1
    (shar / "recording.000000.tar").unlink()
    command("list", shar).refused("recording.000000.tar, which is missing")


def test_lhotse_supervisions_are_found_from_their_recordings_or_their_folder(tmp_path, rows):
    expected = read(WRITERS["lhotse_supervisions"](tmp_path, rows))
    assert read(tmp_path) == read(tmp_path / "tones_recordings_train.jsonl.gz") == expected
    shutil.copy(tmp_path / "tones_supervisions_train.jsonl.gz", tmp_path / "tones_supervisions_dev.jsonl.gz")
    assert read(tmp_path, use="train") == expected
    command("list", tmp_path, "--split", "dev").refused("recordings must be beside them")


def test_nemo_tars_by_folder_by_pattern_and_with_a_manifest_for_each(tmp_path, rows):
    expected = read(manifest := WRITERS["nemo_tarred"](tmp_path, rows))
    assert read(tmp_path) == expected
    assert read(tmp_path / "audio_{1..2}.tar") == expected[5:]
    (tmp_path / "sharded_manifests").mkdir()
    for shard in range(3):
        write_rows(tmp_path / f"sharded_manifests/manifest_{shard}.json", read_rows(manifest)[5 * shard :][:5])
    entries = read_rows(manifest)
    manifest.unlink()
    pattern = tmp_path / "sharded_manifests/manifest__OP_0..2_CL_.json"
    assert read(tmp_path) == read(pattern) == read(tmp_path / "audio__OP_0..2_CL_.tar") == expected
    assert "12 utterances" in Run(tmp_path / "run", pattern).train("train.max_steps=1").last.err

    later = {"audio_filepath": entries[0]["audio_filepath"].replace(".", "-sub1."), "offset": 0.1, "duration": 0.1}
    write_rows(manifest, [entries[0] | later, entries[1] | {"_skipme": "low quality"}])
    (segment,) = read(manifest)
    np.testing.assert_array_equal(load(segment.audio), load(expected[0].audio)[1600:3200])
    assert "left out 1 row marked _skipme" in command("list", manifest).err
    command("list", write_rows(manifest, [entries[0], entries[1] | {"shard_id": 1}])).refused("line 2", "no member")


@pytest.mark.parametrize(
    ("fields", "language", "task", "channel"),
    [
        ({"source_lang": "de", "target_lang": "en", "taskname": "s2t_translation"}, "de", "translate", None),
        ({"source_lang": "en", "target_lang": "de"}, "en", "translate into de", None),
        ({"source_lang": "en", "target_lang": "en-GB", "taskname": "asr", "channel": 1}, "en", "transcribe", 1),
        ({"task": "translate", "tgt_lang": "en", "channel_selector": 0}, None, "translate", 0),
    ],
)
@pytest.mark.parametrize(
    "keys",
    [
        ("audio", "text"),
        ("audio_filepath", "text"),
        ("wav", "txt"),
        ("source", "target"),
        ("wav", "wrd"),
        ("file_name", "text"),
        ("clip", "sentence"),
    ],
)
def test_no_format_drops_a_task_a_language_or_a_channel(tmp_path, keys, fields, language, task, channel):
    (found,) = read(write_rows(tmp_path / "m.jsonl", [{"id": "a", keys[0]: "a.wav", keys[1]: "x", **fields}]))
    assert (found.text, found.language, found.task, found.audio.channel) == ("x", language, task, channel)


def test_a_model_refuses_to_take_for_a_transcript_what_is_a_translation(tmp_path, rows, new_run):
    fields = {"source_lang": "en", "target_lang": "de"}
    data = write_rows(tmp_path / "m.json", [{"audio_filepath": row["audio"], "text": "a", **fields} for row in rows])
    new_run(tmp_path / "whisper", "whisper", data=data).attempt().refused("no task 'translate into de'")
    run = Run(tmp_path / "conformer", data, "train.max_steps=1")
    run.attempt().refused("this model takes none", "data.columns={task:'',target_language:''}")
    assert run.train("data.columns={task:'',target_language:''}").steps() == [1]


def test_channels_in_kaldi_and_speechbrain_and_a_channel_that_is_a_name(tmp_path):
    (tmp_path / "wav.scp").write_text("r a.wav\n")
    (tmp_path / "segments").write_text("a r 0 1 1\nb r 0 1 A\nc r 1 2\n")
    assert [each.audio.channel for each in read(tmp_path)] == [1, 0, None]
    (tmp_path / "m.csv").write_text("ID,wav,wrd,channel\na,a.wav,x,B\nb,a.wav,x,Radio One\n")
    assert [each.audio.channel for each in read(tmp_path / "m.csv")] == [1, None]
    assert "chooses no audio channel" in command("list", tmp_path / "m.csv").err


def test_features_in_an_ark_are_refused(tmp_path):
    import kaldiio

    kaldiio.save_ark(str(tmp_path / "a.ark"), {"a": np.zeros((9, 9), np.float32)}, str(tmp_path / "wav.scp"))
    command("list", tmp_path).refused("wav.scp, line 1", "holds features")


def test_columns_can_be_named_in_tables_and_in_json(tmp_path, rows):
    (table := tmp_path / "m.csv").write_text(
        f"Calls\n\nDatei;Was gesagt;Wer;Von;Bis\n{rows[0]['audio']};ab;Ann;0.1;0.2\n"
    )
    command("list", table).refused("no known format", "--columns")
    (row,) = listed(table, "--columns", "audio=datei,text=Was gesagt,speaker=wer,start=von,end=bis")
    assert [row[key] for key in ("text", "speaker", "start", "duration")] == ["ab", "Ann", 0.1, 0.1]
    lines = write_rows(
        tmp_path / "m.jsonl", [{"audio": row["audio"], "text": "1", "said": {"words": "ab"}} for row in rows]
    )
    Run(tmp_path / "run", lines, "data.columns={text:said.words}").train("train.max_steps=1").train("train.max_steps=2")
    assert {each.text for each in read(lines, columns={"text": "said.words"})} == {"ab"}
    command("list", lines, "--columns", "txet=text").refused("Did you mean 'text'")
    command("list", lines, "--split", "train").refused("'split' does not apply")


def test_a_common_voice_folder_serves_each_use(tmp_path, rows):
    shutil.copy(train := WRITERS["commonvoice"](tmp_path, rows), tmp_path / "dev.tsv")
    train.write_text("".join(train.read_text().splitlines(keepends=True)[:4]))
    (tmp_path / "clip_durations.tsv").write_text("clip\tduration[ms]\n")
    assert [len(read(tmp_path, use=use)) for use in ("train", "valid")] == [3, 12]
    command("list", tmp_path).refused("the splits dev, train.")


def test_fairseq_transcripts_must_be_as_many_as_the_clips(tmp_path, rows):
    data = WRITERS["fairseq"](tmp_path, rows[:2])
    (tmp_path / "train.wrd").write_text("one\n")
    command("list", data).refused("1 transcripts", "2 clips")
    (tmp_path / "train.wrd").unlink()
    (tmp_path / "train.ltr").write_text("A B | C |\n\n")
    assert [each.text for each in read(data)] == ["AB C", ""]


def test_a_file_that_is_passed_over_is_named_each_time(tmp_path, rows):
    (tmp_path / "notes.xlsx").write_bytes(b"PK")
    command("list", tmp_path).refused("notes.xlsx", "Save it as CSV")
    shutil.copy(rows[0]["audio"], tmp_path / "a.flac")
    assert "passed over 1 file as not audio: notes.xlsx" in command("list", tmp_path).err
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("ab")
    assert all("b.txt, notes.xlsx" in command("list", tmp_path).err for _ in range(2))


@pytest.mark.parametrize(
    "content",
    [
        'a|It is 2, "he|It is two, "he\nb|x|x\n',
        'My corpus||\n\na|2|It is two, "he|\n||\nb|x|x|\n',
        '"a"|"It is two, ""he"\n"b"|"x"\n',
        'a,2,"It is two, ""he"\nb,x,x\n',
        'wavs/a.wav\tIt is two, "he\nwavs/b.wav\tx\n',
    ],
)
def test_ljspeech_as_people_save_it(tmp_path, content):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/a.wav").touch()
    (tmp_path / "metadata.csv").write_text(content)
    expected = [(str(tmp_path / "wavs/a.wav"), 'It is two, "he'), (str(tmp_path / "wavs/b.wav"), "x")]
    assert [(each.audio.path, each.text) for each in read(tmp_path)] == expected


@pytest.mark.parametrize("content", ["a.wav;text\nb.wav;words\n", "Well, speech, I said\nOne | two\n"])
def test_a_row_or_a_sentence_is_not_taken_for_a_header(tmp_path, content):
    (tmp_path / "m.txt").write_text(content)
    command("list", tmp_path / "m.txt").refused("no known format")


def test_our_json_lines_read_usual_names_as_a_table_does(tmp_path):
    row = {"audio": "a.wav", "text": "x", "start_time": 0.5, "end_time": 1.5, "speaker_id": "s", "lang": "de"}
    other = {"audio": "b.wav", "text": "y", "offset": 2, "duration": 3, "channel": "right"}
    first, second = read(write_rows(tmp_path / "m.jsonl", [row, other]))
    assert (first.audio[1:3], first.speaker, first.language, second.audio[1:4]) == ((0.5, 1), "s", "de", (2, 3, 1))


def test_naming_the_text_keeps_the_rules_of_a_format(tmp_path, rows):
    entries = [{"audio_filepath": row["audio"], "text": "a", "pnc": "A.", "from": "de"} for row in rows[:2]]
    nemo = write_rows(tmp_path / "nemo.json", [entries[0], entries[1] | {"_skipme": 1}])
    for named in ({}, {"audio": "audio_filepath"}):
        (found,) = read(nemo, columns={"text": "pnc", "source_language": "from"} | named)
        assert (found.text, found.language) == ("A.", "de")
    command("list", nemo, "--columns", "text=pcn").refused("no column 'pcn'")
    command("pack", write_rows(tmp_path / "m.jsonl", rows), tmp_path / "packed").succeeded()
    for data, name in ((WRITERS["commonvoice"](tmp_path, rows), "path"), (tmp_path / "packed/index.jsonl", "id")):
        renamed, plain = read(data, columns={"text": name}), read(data)
        assert [each.audio for each in renamed] == [each.audio for each in plain]
        assert renamed[0].text.startswith(plain[0].id)


@pytest.mark.parametrize("speakers", [("1088", "19"), ("ann", "ann")])
def test_a_speaker_is_not_taken_for_the_text(tmp_path, speakers):
    (data := tmp_path / "m.txt").write_text("a.wav|It is a text|{}\nb.wav|It is another|{}\n".format(*speakers))
    command("list", data).refused("seems to be a speaker", "audio|text|speaker")
    data.write_text("a.wav|{}|It is a text\nb.wav|{}|It is another\n".format(*speakers))
    assert [each.text for each in read(data)] == ["It is a text", "It is another"]


def test_the_json_of_a_tar_member_gives_its_text_and_meaning(tmp_path, rows):
    write_rows(tmp_path / "a.json", [{"text": "Hallo", "source_lang": "en", "target_lang": "de", "channel": 0}])
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.add(rows[0]["audio"], "a.flac")
        tar.add(tmp_path / "a.json", "a.json")
    (found,) = read(tmp_path / "0.tar")
    assert (found.text, found.language, found.task, found.audio.channel) == ("Hallo", "en", "translate into de", 0)


def test_an_audio_folder_with_splits(tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metadata.csv").write_text(f"file_name,text\na.wav,{name}\n")
    assert [read(tmp_path, use=use)[0].text for use in ("train", "test")] == ["train", "test"]
    (tmp_path / "metadata.csv").write_text("file_name,text\ntrain/a.wav,x\ntest/b.wav,y\n")
    assert [[each.text for each in read(tmp_path, use=use)] for use in ("train", "test")] == [["x"], ["y"]]
    command("list", tmp_path).refused("the splits test, train", "--split")


def test_shar_in_one_shard(tmp_path, rows):
    cut_set(rows).to_shar(tmp_path, {"recording": "flac"}, shard_size=None)
    assert [row["text"] for row in listed(tmp_path)] == [row["text"] for row in rows]


SPANS = {"a": (0.1, 0.9), "b": (0.8, 0.9), "c": (2.1, 0.6), "d": (2.2, 0.2)}  # each start and duration
OPERATIONS = {
    "trim": lambda cuts: cuts.trim_to_supervisions(),
    "trim_alone": lambda cuts: cuts.trim_to_supervisions(keep_overlapping=False),
    "windows": lambda cuts: cuts.cut_into_windows(2.0, hop=1.0),
    "pad": lambda cuts: cuts.trim_to_supervisions(keep_overlapping=False).pad(duration=2),
    "append": lambda cuts: lhotse.CutSet.from_cuts([lhotse.cut.append_cuts(cuts.cut_into_windows(2.0))]),
}


@pytest.fixture
def meeting(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 48_000), 16000)
    cut = lhotse.Recording.from_file(tmp_path / "a.flac").to_cut()
    custom = {"accent": "Scottish"}
    cut.supervisions = [lhotse.SupervisionSegment(k, "a", *span, text=k, custom=custom) for k, span in SPANS.items()]
    return lhotse.CutSet.from_cuts([cut])


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "jsonl") for name in OPERATIONS), ("trim", "shar"), ("windows", "shar")]
)
def test_lhotses_usual_operations_leave_each_supervision_once_with_its_own_audio(tmp_path, meeting, name, form):
    data = tmp_path / "cuts.jsonl"
    if form == "shar":
        (data := tmp_path / "shar").mkdir()
        OPERATIONS[name](meeting).to_shar(data, {"recording": "flac"}, shard_size=2)
    else:
        OPERATIONS[name](meeting).to_file(data)
    found = {each.id: each for each in read(data) if each.text}
    assert sorted(each.id for each in read(data) if each.text) == sorted(SPANS)
    for cut in meeting.trim_to_supervisions(keep_overlapping=False):
        utterance = found[cut.supervisions[0].id]
        np.testing.assert_allclose(load(utterance.audio), cut.load_audio()[0], atol=1e-4)
        assert utterance.other_columns == {"accent": "Scottish"}


def test_a_shar_names_the_supervisions_whose_audio_it_lacks_and_refuses_a_lost_shard(tmp_path, meeting):
    (shar := tmp_path / "shar").mkdir()
    meeting.cut_into_windows(1.0).to_shar(shar, {"recording": "flac"}, shard_size=1)
    outcome = command("list", shar).succeeded()
    assert "left out 1 supervision of which no cut holds all audio: b" in outcome.err
    assert [each.id for each in read(shar)] == ["a", "c", "d"]
    (shar / "cuts.000001.jsonl.gz").unlink()
    command("list", shar).refused("lacks the file that comes before cuts.000002")
