"""Restyled labels, cuts, detected languages, data.keep and a teacher, where they meet in one run."""

import shutil

import pytest

from tests.run.test_styling import in_capitals
from tests.support.corpora import add_clip, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import PlainRun
from tests.tools.test_cuts_in_a_run import add_talk


def without_text(manifest):
    return write_rows(manifest, [{key: row[key] for key in ("id", "audio", "speaker")} for row in read_rows(manifest)])


@pytest.mark.parametrize("named_by", ["model", "rows"])
def test_the_start_prepares_data_in_a_language_that_it_lacks(tmp_path, new_run, named_by):
    data = tone_corpus(tmp_path / "data", 6)
    add_clip(data, "long", "abcd abcd", speak("abcd " * 6))
    language = "ig"
    if named_by == "rows":
        write_rows(data, [row | {"language": "ig"} for row in read_rows(data)])
        language = "null"
    kept = without_text(tone_corpus(tmp_path / "kept", 2, seed=3, name="old"))
    run = new_run(tmp_path / "run", "whisper", f"model.language={language}", f"data.keep={kept}", data=data)
    run.settings.append("model.window=full")  # from which this random model writes transcripts that are short enough
    run.train("text.style=auto", "data.max_skipped_share=1", "train.max_steps=1")
    assert "stands in for it" in run.last.err
    assert (run.folder / "model_labelled/cuts-0.json").exists()


def test_a_validation_set_is_restyled_as_the_corpus_that_it_is_like(tmp_path, trained, train_set, valid_set):
    """The start writes in lower case. Only the kept labels are in capitals, and some of the others."""
    kept = in_capitals(tmp_path, tone_corpus(tmp_path / "kept", 40, seed=3, name="old"))
    valid = tone_corpus(tmp_path / "valid", 12, seed=4, name="valid")
    add_clip(valid, "acronym", "ABC", speak("abc"))
    run = PlainRun(tmp_path / "run", train_set, f"init_from.path={trained.folder}", f"data.valid={valid}")
    run.train(f"data.keep={kept}", "text.style=auto", "train.max_steps=1")
    restyled = sorted(file.name for file in run.folder.glob("model_labelled/*.restyled.jsonl"))
    assert restyled == ["train-1.restyled.jsonl", "valid-1.restyled.jsonl"]


def test_a_row_that_is_listed_twice_is_skipped_under_a_teacher(tmp_path, trained):
    data = tone_corpus(tmp_path / "data", 4)
    rows = read_rows(data)
    del rows[1]["text"]
    write_rows(data, [*rows, rows[0], rows[1]])
    teacher = ("objective=distill", f"objective.teacher={trained.folder}", "objective.targets=transcripts")
    run = PlainRun(tmp_path / "run", data, *teacher).train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 4 + 3
    assert "listed twice" in run.last.err


def test_kept_speech_has_its_languages_under_a_teacher(tmp_path, new_run, hub):
    kept = tone_corpus(tmp_path / "kept", 3, seed=3, name="old")
    teacher = ("objective=distill", f"objective.teacher={hub}/whisper", "objective.targets=transcripts")
    run = new_run(tmp_path / "run", "whisper", *teacher, f"data.keep={kept}", data=tone_corpus(tmp_path / "data", 4))
    run.train("data.max_skipped_share=1", "train.max_steps=1")
    detected = {row["language"] for row in read_rows(run.folder / "model_labelled/keep-0.languages.jsonl")}
    rows = [row for file in run.folder.glob("model_labelled/*.manifest.jsonl") for row in read_rows(file)]
    assert {row.get("language") for row in rows if row["id"].startswith("old")} == detected


@pytest.mark.slow
def test_all_of_it_resumes_elsewhere_with_moved_data_and_no_cache(tmp_path, knows_pauses):
    def corpora(folder):
        return f"data.train={folder}/train.jsonl", f"data.keep={folder}/old.jsonl", f"data.valid={folder}/valid.jsonl"

    data = tone_corpus(tmp_path / "data", 8)
    add_talk(data)
    rows = [row | {"text": row["text"].upper()} for row in read_rows(data)]
    del rows[0]["text"]
    write_rows(data, [*rows, rows[1]])
    without_text(tone_corpus(data.parent, 40, seed=3, name="old"))
    tone_corpus(data.parent, 4, seed=4, name="valid")
    start = shutil.copytree(knows_pauses.folder / "final", tmp_path / "start")
    unbroken = PlainRun(tmp_path / "unbroken", data, "model.family=conformer", f"init_from.path={start}")
    unbroken.settings += [*corpora(data.parent), "text.style=auto", "data.step_seconds=20", "checkpoint.final=last"]
    unbroken.settings += ["objective=distill", f"objective.teacher={knows_pauses.folder}"]
    unbroken.settings += ["objective.targets=transcripts", "model.dropout=0", "train.max_steps=4"]
    unbroken.train()
    run = unbroken.again(tmp_path / "run", f"data.cache_dir={tmp_path}/first").train("train.max_steps=2")
    shutil.rmtree(start)
    run.settings += [*corpora(data.parent.rename(tmp_path / "moved")), f"data.cache_dir={tmp_path}/second"]
    run.train("--dry-run")
    elsewhere = run.again(tmp_path / "elsewhere").train(f"resume={run.checkpoint()}", "train.max_steps=3")
    two = run.again(shutil.copytree(elsewhere.folder, tmp_path / "two"), f"data.cache_dir={tmp_path}/third")
    shutil.rmtree(run.folder)
    assert elsewhere.train().column("loss")[-2:] == unbroken.column("loss")[-2:]
    assert two.train(processes=2).column("loss")[-1] == pytest.approx(unbroken.column("loss")[-1], rel=1e-3)
