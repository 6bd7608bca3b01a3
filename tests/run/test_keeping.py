"""data.keep: speech that is replayed in training, and scored beside the validation sets."""

import shutil

import pytest

from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, assert_identical, command


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """40 clips of 10 speakers, with transcripts and without."""
    transcribed = tone_corpus(tmp_path_factory.mktemp("kept"), 40, seed=3, name="old")
    rows = [{key: row[key] for key in ("id", "audio", "speaker")} for row in read_rows(transcribed)]
    return transcribed, write_rows(transcribed.with_name("audio.jsonl"), rows)


@pytest.fixture
def fine_tune(tmp_path, trained, train_set, valid_set):
    start = (f"init_from.path={trained.folder}", "optim.lr=1e-3", "train.validate_first=auto", "model.dropout=0")
    return PlainRun(tmp_path / "run", train_set, f"data.valid={valid_set}", *start)


def seen_in(file):
    return [key for part in read_rows(file) for key in part["ids"]]


def test_it_is_a_fifth_of_each_epoch_and_its_held_out_part_never_ranks(tmp_path, fine_tune, kept):
    run = fine_tune.train(f"data.keep={kept[0]}", "train.max_epoch=4", fault=f"{tmp_path}/seen:*")
    seen = seen_in(tmp_path / "seen")
    replayed = [key for key in seen if key.startswith("old")]
    assert len(seen) - len(replayed) == 4 * 24
    assert len(replayed) / len(seen) == pytest.approx(0.2, abs=0.05)
    scored = read_rows(run.folder / "measured/valid-2.jsonl")
    assert 4 <= len(scored) <= 8
    assert not {row["speaker"] for row in scored} & {key.partition("-")[0] for key in replayed}
    assert run.column("set", "valid") == ["valid", "keep/old"] * 5
    assert run.result()["validated_on"] == "valid"


def test_a_gain_is_given_up_for_it_and_the_verdict_has_both_sides(tmp_path, trained, kept):
    """The domain has two tones' letters swapped, so that whatever is learnt of it is wrong elsewhere."""

    def swapped(name, count, seed):
        manifest = tone_corpus(tmp_path / name, count, seed=seed, name=name)
        table = str.maketrans("ab", "ba")
        return write_rows(manifest, [row | {"text": row["text"].translate(table)} for row in read_rows(manifest)])

    old = tone_corpus(tmp_path / "old", 200, seed=6, name="old")
    settings = (f"init_from.path={trained.folder}", f"data.valid={swapped('valid', 12, 5)}", "optim.lr=5e-3")
    free = PlainRun(tmp_path / "free", swapped("train", 60, 4), *settings, "train.validate_first=auto")
    free.settings += ["train.max_steps=60", "train.validate_interval=60"]
    assert "was not measured" in free.train().result()["kept"][0]
    run = free.again(tmp_path / "kept", f"data.keep={old}").train()
    result = run.result()
    assert result["start_share"] > free.result()["start_share"]
    (sentence,) = result["kept"]
    scores = result["other_sets"]["keep/old"]
    assert f"keep/old: WER {scores['final']['plain_wer'] - scores['start']['plain_wer']:+.2f} points" in sentence
    assert sentence in run.last.err


def test_the_start_transcribes_it_and_a_resume_needs_only_the_run(tmp_path, fine_tune, kept, trained):
    unbroken = fine_tune.again(tmp_path / "unbroken", f"data.keep={kept[1]}", "train.max_steps=10").train()
    heard = command("transcribe", trained.folder, kept[1]).succeeded().out
    stored = read_rows(unbroken.folder / "model_labelled/keep-0.transcripts.jsonl")
    assert len(stored) > 35
    assert {f"{row['id']}\t{row['text']}" for row in stored} <= set(heard.splitlines())
    assert unbroken.rows("valid")[1]["cer"] == 0
    assert all("only transcripts could tell" in sentence for sentence in unbroken.result()["kept"])
    assert "keep/audio (against the start's transcripts)" in unbroken.last.err
    run = unbroken.again(tmp_path / "run").train(fault="SIGTERM:4")
    wider = run.again(shutil.copytree(run.folder, tmp_path / "wider"))
    assert_identical(run.train(f"data.cache_dir={tmp_path}/empty"), unbroken)
    assert "starting model transcribes" not in run.last.err
    wider.attempt("data.keep=null").refused("data.keep")
    (wider.folder / "model_labelled/keep-0.transcripts.jsonl").write_text("")
    wider.attempt().refused("is missing or has changed")
    two = unbroken.again(tmp_path / "two", f"data.cache_dir={tmp_path}/other").train(processes=2)
    assert two.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-3)


def test_little_of_it_is_not_repeated_much_and_no_validation_audio_is_replayed(tmp_path, fine_tune, kept, valid_set):
    rows = [row | {"audio": str(valid_set.parent / row["audio"])} for row in read_rows(valid_set)]
    shortest = min(read_rows(kept[0]), key=lambda row: len(row["text"]))
    few = write_rows(kept[0].with_name("few.jsonl"), [shortest, *rows])
    run = fine_tune.train(f"data.keep={few}", "train.max_epoch=1", fault=f"{tmp_path}/seen:*")
    assert [key for key in seen_in(tmp_path / "seen") if not key.startswith("train")] == [shortest["id"]] * 3
    assert "replayed but not scored" in run.last.err


def test_it_never_takes_the_place_of_a_validation_set(fine_tune, kept):
    run = fine_tune.train("data.valid=null", f"data.keep={kept[0]}", "train.max_steps=2")
    assert not run.rows("valid")
    assert "nothing else to validate on" in run.last.err


def test_what_is_refused(tmp_path, fine_tune, kept, train_set):
    PlainRun(tmp_path / "scratch", train_set, f"data.keep={kept[0]}").attempt().refused("needs a starting model")
    fine_tune.attempt(f"data.keep={train_set}").refused("Name other speech")
    fine_tune.attempt("data.keep=nowhere").refused("data.keep")


def test_its_languages_are_detected_and_do_not_become_the_models(tmp_path, new_run, kept, two_clips):
    run = new_run(tmp_path / "run", "whisper", f"data.valid={two_clips}", f"data.keep={kept[0]}", "train.max_steps=2")
    unbroken = run.again(tmp_path / "unbroken").train()
    languages = read_rows(unbroken.folder / "model_labelled/keep-0.languages.jsonl")
    scored = read_rows(unbroken.folder / "measured/valid-2.jsonl")
    assert {row["language"] for row in scored} <= {row["language"] for row in languages}
    assert "The model's language is en." in unbroken.last.err
    assert_identical(run.train(fault="SIGTERM:1").train(), unbroken)
