"""A score is of what was given, and a run's page holds nothing private."""

import json
import re
import shutil

import jiwer
import pytest

from asr_train import api
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import PlainRun, command, finish, program


def rows_of(manifest):
    return [row | {"audio": str(manifest.parent / row["audio"])} for row in read_rows(manifest)]


@pytest.fixture
def half_gone(tmp_path, valid_set):
    """Three clips, two files that are missing, and one that is no audio."""
    rows = rows_of(valid_set)[:6]
    (tmp_path / "garbage.wav").write_text("garbage")
    for row, name in zip(rows[3:], ("gone.wav", "lost.wav", "garbage.wav"), strict=True):
        row["audio"] = str(tmp_path / name)
    return write_rows(tmp_path / "half.jsonl", rows)


def test_missing_audio_is_not_the_models_error(tmp_path, trained, half_gone):
    rows = read_rows(half_gone)
    heard = api.load(trained.folder).transcribe([row["audio"] for row in rows[:3]])
    expected = pytest.approx(100 * jiwer.wer([row["text"] for row in rows[:3]], heard))
    result = api.evaluate(trained.folder, half_gone)
    assert result["wer"] == expected
    assert (result["complete"], result["missing_ids"]) == (False, [row["id"] for row in rows[3:]])
    evaluated = command("evaluate", trained.folder, half_gone, "--hypotheses", tmp_path / "evaluated.txt")
    assert evaluated.status == 1
    assert "incomplete: it is of 3 of 6 utterances" in evaluated.out
    for name, options in (("plain.txt", ()), ("rows.jsonl", ("--json",))):
        transcribed = command("transcribe", trained.folder, half_gone, *options)
        assert transcribed.status == 1
        (tmp_path / name).write_text(transcribed.out)
    for name in ("evaluated.txt", "plain.txt", "rows.jsonl"):
        scored = command("score", half_gone, tmp_path / name, "--json")
        assert (scored.status, json.loads(scored.out)["wer"]) == (1, expected)
    assert command("audit", trained.folder, half_gone).status == 1
    nothing = command("evaluate", trained.folder, write_rows(tmp_path / "none.jsonl", rows[3:]))
    assert nothing.status == 1
    assert "no error rate" in nothing.out


@pytest.mark.slow
def test_several_processes_end_an_incomplete_score_with_status_1(trained, half_gone):
    options = ("--json", "--processes=2", "--device=cpu", "--batch-seconds=0.1")
    outcome = finish(program("python", "-m", "asr_train.cli", "evaluate", trained.folder, half_gone, *options))
    assert outcome.status == 1
    assert json.loads(outcome.out)["wer"] == api.evaluate(trained.folder, half_gone)["wer"]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_leaves_missing_audio_out_of_its_scores(tmp_path, trained, train_set, half_gone, processes):
    settings = (f"data.valid={half_gone}", f"init_from.path={trained.folder}", "optim.lr=1e-12", "train.max_steps=1")
    run = PlainRun(tmp_path / "run", train_set, *settings, "train.validate_first=true", "train.report=true")
    outcome = run.attempt(processes=processes)
    readable = api.evaluate(trained.folder, write_rows(tmp_path / "readable.jsonl", read_rows(half_gone)[:3]))
    result = run.result()
    assert [result[when]["wer"] for when in ("start", "final")] == [readable["wer"]] * 2
    assert (outcome.status, result["state"], result["final"]["missing"]) == (1, "finished", 3)
    for text in (outcome.err, *((run.folder / name).read_text() for name in ("report.html", "final/README.md"))):
        assert "3 of 6 utterances" in text


def test_a_missing_hypothesis_makes_a_score_incomplete(tmp_path):
    (tmp_path / "ref").write_text("u1 close the gate\nu2 go home\n")
    (tmp_path / "hyp").write_text("u1 close the gate\n")
    outcome = command("score", tmp_path / "ref", tmp_path / "hyp", tmp_path / "ref")
    assert outcome.status == 1
    assert "0 errors in 3 words" in outcome.out
    assert "WER +0.00 points" in outcome.out


@pytest.fixture(scope="module")
def styled(tmp_path_factory, trained, train_set, valid_set):
    """A run with a report, whose validation set has a style that the model lacks, and a word that it cannot know."""
    folder = tmp_path_factory.mktemp("styled")
    data = folder / "confidential"
    data.mkdir()
    rows = [row | {"id": row["audio"], "text": row["text"].title() + "!"} for row in rows_of(valid_set)]
    rows[0]["text"] += " Rumpelstiltskin"
    valid = write_rows(data / "valid.jsonl", rows)
    start = shutil.copytree(trained.folder / "final", data / "start")
    settings = (f"data.valid={valid}", f"init_from.path={start}", "optim.lr=1e-6", "train.max_steps=2")
    run = PlainRun(data / "run", train_set, *settings, "model.family=conformer", "train.report=true")
    return run.train("train.validate_first=true")


def test_each_corpus_shows_the_rate_that_ranks(styled, valid_set):
    valid = styled.folder.with_name("valid.jsonl")
    final = styled.result()["final"]
    assert final["plain_wer"] < 50 < final["wer"]
    lines = command("evaluate", styled.folder, valid, valid_set).succeeded().out.splitlines()
    (line,) = (line for line in lines if f"corpus {valid} " in line)
    assert f"utterances): plain WER {final['plain_wer']:.2f}%" in line
    assert lines[0].startswith("Without case and punctuation: WER")


def test_the_reports_table_and_first_curve_show_the_rate_that_ranks(styled):
    page = (styled.folder / "report.html").read_text()
    table = page.partition('<table id="runs">')[2].partition("</table>")[0]
    assert table.count(f"plain WER {styled.result()['final']['plain_wer']:.2f}%") == 2
    assert re.findall("<figcaption>(.*?)<", page)[0] == "WER without case, punctuation (%)"
    assert re.search(r"validation on valid: loss \S+ plain WER", styled.last.err)


def test_a_runs_page_holds_no_recording_transcript_or_path(styled, valid_set, train_set):
    page = (styled.folder / "report.html").read_text()
    private = ["base64", "Rumpelstiltskin", "confidential", str(valid_set.parent), str(train_set.parent)]
    assert [each for each in private if each in page] == []
    assert "Rumpelstiltskin" in (styled.folder / "report-private/errors.js").read_text()


@pytest.mark.parametrize("tool", ["report", "audit"])
def test_a_page_that_is_asked_for_holds_no_path(tmp_path, styled, valid_set, tool):
    arguments = {"report": ["--out"], "audit": [styled.folder.with_name("valid.jsonl"), "--page"]}[tool]
    command(tool, styled.folder, *arguments, tmp_path / "page.html").succeeded()
    page = (tmp_path / "page.html").read_text()
    assert "base64" in page
    assert "Rumpelstiltskin" in page
    assert [each for each in ("confidential", str(valid_set.parent)) if each in page] == []


def compared(folder, *texts, normaliser="none"):
    paths = [write_rows(folder / f"{place}.jsonl", [{"id": "talk", "text": text}]) for place, text in enumerate(texts)]
    return json.loads(command("score", *paths, "--json", "--normaliser", normaliser).succeeded().out)


def test_one_long_recording_can_show_a_difference(tmp_path):
    words = [f"word{number}" for number in range(400)]
    wrong = [place * 37 % 400 for place in range(52)]
    first, second = (
        " ".join("x" if place in wrong[:count] else word for place, word in enumerate(words)) for count in (52, 37)
    )
    result = compared(tmp_path, " ".join(words), first, second)
    assert (result["errors"], result["second"]["errors"]) == (52, 37)
    assert result["p_value"] < 0.01
    assert result["comparison"]["wer"]["interval"][1] < 0
    assert result["wer_interval"][0] < result["wer"] < result["wer_interval"][1]


@pytest.mark.parametrize("normaliser", ["none", "lower", "basic", "english"])
@pytest.mark.parametrize(
    "text", ["ភាសា\u200bខ្មែរ\u200bស្រួល", "\u202bשלום עולם\u202c", "\ufeffgate\u00adway \u200e open"]
)
def test_invisible_characters_change_no_score(tmp_path, text, normaliser):
    visible = re.sub("[\u00ad\u200b\u200e\u202b\u202c\ufeff]", "", text)
    for pair in ((text, visible), (visible, text)):
        result = compared(tmp_path, *pair, normaliser=normaliser)
        assert {result[prefix + rate] for prefix in ("", "plain_") for rate in ("wer", "cer", "mer")} == {0}


def test_a_run_shows_no_literal_rate_against_references_without_style(tmp_path, trained, train_set, valid_set):
    valid = write_rows(tmp_path / "valid.jsonl", [row | {"text": row["text"].upper()} for row in rows_of(valid_set)])
    settings = (f"data.valid={valid}", f"init_from.path={trained.folder}", "optim.lr=1e-6", "train.max_steps=1")
    run = PlainRun(tmp_path / "run", train_set, *settings, "train.validate_first=true", "train.report=true").train()
    assert run.result()["final"]["plain_wer"] < 50 < run.result()["final"]["wer"]
    for text in (run.last.err, *((run.folder / name).read_text() for name in ("report.html", "final/README.md"))):
        assert "plain WER" in text
        assert not re.search(r"(?<!plain )[WC]ER(?! without)", text)
