"""What a run validates on is about the share asked for, and is not what it trains on."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile

from tests.support.corpora import read_rows, speak, tone_corpus, write_rows
from tests.support.harness import PlainRun, command


def one_step(folder, data, *settings):
    return PlainRun(folder / "run", data, "train.max_steps=1", *settings).train()


def held_out(run):
    return [row for path in sorted(run.folder.glob("measured/valid-*.jsonl")) for row in read_rows(path)]


def trained_on(run):
    return sum(map(int, re.findall(r"Training data .*?: (\d+) utterances", run.last.err)))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """200 rows without speakers."""
    manifest = tone_corpus(tmp_path_factory.mktemp("clips"), 200)
    return [
        {"id": row["id"], "audio": str(manifest.parent / row["audio"]), "text": row["text"]}
        for row in read_rows(manifest)
    ]


def spoken_by(rows, speakers):
    return [row | {"speaker": speaker} for row, speaker in zip(rows, speakers, strict=True)]


@pytest.mark.parametrize("names", [("ann", "bob"), ("bob", "ann")])
def test_of_speakers_with_190_and_10_clips_the_10_are_held_out(tmp_path, clips, names):
    data = write_rows(tmp_path / "all.jsonl", spoken_by(clips, [names[0]] * 190 + [names[1]] * 10))
    run = one_step(tmp_path, data, "data.valid_share=0.05")
    assert [row["speaker"] for row in held_out(run)] == [names[1]] * 10
    assert trained_on(run) == 190


def test_two_equal_speakers_lose_only_the_share(tmp_path, clips):
    data = write_rows(tmp_path / "all.jsonl", spoken_by(clips, ["ann", "bob"] * 100))
    run = one_step(tmp_path, data, "data.valid_share=0.05")
    assert 5 <= len(held_out(run)) <= 15
    assert trained_on(run) == 200 - len(held_out(run))
    assert "share a speaker with training" in run.last.err


def test_a_clip_that_is_listed_twice_is_on_one_side(tmp_path, clips):
    copies = [row | {"id": f"copy{number}"} for number, row in enumerate(clips[:60])]
    for row in copies:
        row["audio"] = str(shutil.copy(row["audio"], tmp_path / f"{row['id']}.wav"))
    run = one_step(tmp_path, write_rows(tmp_path / "all.jsonl", clips[:60] + copies), "data.valid_share=0.1")
    ids = {row["id"] for row in held_out(run)}
    assert ids
    assert [row["id"] in ids for row in clips[:60]] == [row["id"] in ids for row in copies]


def test_a_speaker_of_two_corpora_is_on_one_side(tmp_path, clips):
    first = spoken_by(clips[:100], [f"s{number // 10}" for number in range(100)])
    second = spoken_by(clips[100:], [f"s{number // 5}" for number in range(100)])
    data = f"[{write_rows(tmp_path / 'first.jsonl', first)},{write_rows(tmp_path / 'second.jsonl', second)}]"
    run = one_step(tmp_path, data, "data.valid_share=0.2")
    speakers = {row["speaker"] for row in held_out(run)}
    assert {row["id"] for row in held_out(run)} == {row["id"] for row in first + second if row["speaker"] in speakers}
    assert len(run.rows("valid")) == 2


def test_of_six_subtitled_recordings_one_is_held_out(tmp_path):
    talks = tmp_path / "talks"
    talks.mkdir()
    for talk in range(6):
        cues = [np.pad(speak("abc", 10 * talk + cue), (0, 16000))[:16000] for cue in range(8)]
        soundfile.write(talks / f"talk{talk}.wav", np.concatenate(cues), 16000)
        subtitles = [f"{cue + 1}\n00:00:0{cue},000 --> 00:00:0{cue},900\nabc\n\n" for cue in range(8)]
        (talks / f"talk{talk}.srt").write_text("".join(subtitles))
    run = one_step(tmp_path, talks, "data.valid_share=0.1")
    assert len({row["audio"] for row in held_out(run)}) == 1
    assert trained_on(run) == 40


def test_the_held_out_clips_stay_when_rows_are_added_and_reordered(tmp_path, clips):
    held = []
    for name, rows in {"before": clips[:150], "after": clips[::-1]}.items():
        run = one_step(tmp_path / name, write_rows(tmp_path / f"{name}.jsonl", rows), "data.valid_share=0.3")
        held.append({row["id"] for row in held_out(run)} & {row["id"] for row in clips[:150]})
    assert held[0] == held[1]


def test_a_corpus_with_only_a_train_split_is_not_validated_on_its_training_clips(tmp_path, clips):
    split = tmp_path / "corpus/train"
    split.mkdir(parents=True)
    rows = [{"file_name": f"{row['id']}.wav", "text": row["text"]} for row in clips[:40]]
    for row in clips[:40]:
        shutil.copy(row["audio"], split)
    write_rows(split / "metadata.jsonl", rows)
    run = one_step(tmp_path, split.parent, f"data.valid={split.parent}")
    result = run.result()
    assert 0 < result["final"]["utterances"] == 40 - trained_on(run) <= 8
    assert result["validated_on"] == "the held-out part of corpus"
    stored = run.folder / "measured/valid-1.jsonl"
    scored = json.loads(command("evaluate", run.folder, stored, "--json", "--trust-code").out)
    assert (scored["utterances"], scored["cer"]) == (result["final"]["utterances"], result["final"]["cer"])


def test_validation_clips_are_taken_out_of_training(tmp_path, clips):
    valid = write_rows(tmp_path / "dev.jsonl", clips[30:45])
    run = one_step(tmp_path, write_rows(tmp_path / "all.jsonl", clips[:40]), f"data.valid={valid}")
    assert (trained_on(run), run.column("utterances", "valid")) == (30, [15])


def test_one_clip_cannot_be_on_both_sides(tmp_path, clips):
    data = write_rows(tmp_path / "one.jsonl", clips[:1])
    PlainRun(tmp_path / "run", data, f"data.valid={data}", "train.max_steps=1").attempt().refused("data.valid")


def test_a_fine_tune_holds_out_enough_for_a_verdict_by_default(tmp_path, clips, trained):
    data = write_rows(tmp_path / "all.jsonl", spoken_by(clips, [f"s{number % 20}" for number in range(200)]))
    run = one_step(tmp_path, data, f"init_from.path={trained.folder}", "train.validate_first=auto")
    assert 30 <= len(held_out(run)) <= 40
    assert "verdict" in run.result()
