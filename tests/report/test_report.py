"""The report, in a real browser, and the trackers."""

import json
import shutil
from dataclasses import replace
from html import escape

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.cli.main import train_main
from asr_train.report.run_log import MOST_POINTS, labels_of, read_run
from asr_train.storage.shareable import shareable_settings
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, Run, command

MARKUP = "<img/src=x/onerror=document.title='ran'><b>$x_1$"
PLAY = "async audio => { await audio.play(); return audio.duration }"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_set, valid_set):
    folder = tmp_path_factory.mktemp("report")
    rows = [row | {"audio": str(valid_set.parent / row["audio"])} for row in read_rows(valid_set)]
    data = write_rows(folder / "valid.jsonl", [*rows[1:], rows[0] | {"id": MARKUP, "text": f"a {MARKUP} b c d"}])
    settings = (
        f'data.valid=[{{path:{data},name:"<i>set"}},{valid_set}]',
        "train.validate_interval=3",
        "train.max_steps=6",
        "train.report=true",
    )
    first = Run(folder / "first", train_set, *settings).train(fault="SIGTERM:4").train()
    unfinished = Run(folder / "<b>second", train_set, *settings, "optim.lr=0.02", "use_fp16=true").train(
        fault="SIGTERM:5"
    )
    with (unfinished.folder / "metrics.jsonl").open("a") as file:
        file.write('{"split": "train", "st')
    return first.folder, unfinished.folder


def test_a_finished_run_has_a_page_with_playable_audio_and_text_kept_as_text(page, runs):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((runs[0] / "report.html").as_uri())
    assert all(url.startswith(("data:", f"{runs[0].as_uri()}/report")) for url in requests)
    assert page.locator("img, b, i, script:not([src])").count() == 0
    assert MARKUP in page.locator(".alignment").first.inner_text()
    assert page.locator("figure svg").count() == 8  # two rates, since the references have no case or punctuation
    assert "resume" in page.locator("#events").text_content()
    assert page.locator(".confusions tr").count() > 4
    marked = page.locator(".alignment .deleted").first
    assert marked.evaluate("unit => getComputedStyle(unit).backgroundColor") != "rgba(0, 0, 0, 0)"
    page.locator("h1").click()  # browsers play only after a gesture
    assert 0.2 < page.locator("audio").first.evaluate(PLAY) < 2
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_page_alone_shows_no_speech_and_one_that_is_named_plays_its_own(tmp_path, page, runs):
    shutil.copy(runs[0] / "report.html", tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("figure svg").count() >= 8
    assert page.locator("audio, .alignment, .confusions").count() == 0
    assert "report-private lies beside it" in page.locator("#errors").inner_text()
    command("report", runs[0], "--out", tmp_path / "whole.html").succeeded()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "whole.html"]
    page.goto((tmp_path / "whole.html").as_uri())
    assert MARKUP in page.locator(".alignment").first.inner_text()
    assert page.locator("img, b, i, script").count() == 0
    page.locator("h1").click()
    assert 0.2 < page.locator("audio").first.evaluate(PLAY) < 2


def test_only_the_clips_that_the_page_plays_are_kept(tmp_path, runs):
    folder = shutil.copytree(runs[0], tmp_path / "run") / "report-private"
    clips = list(folder.glob("clip-*"))
    assert clips
    assert all(clip.name in (folder / "errors.js").read_text() for clip in clips)
    assert not {clip.suffix for clip in clips} & AUDIO_SUFFIXES  # or they would join a corpus around the run
    (folder / "clip-mine.mpga").write_text("The user's own")
    command("report", folder.parent, "--no-audio").succeeded()
    assert sorted(path.name for path in folder.iterdir()) == ["clip-mine.mpga", "errors.js"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/ann/calls/train.jsonl", "…/train.jsonl"),
        ("../ann/calls/", "…/calls"),
        ("C:\\Users\\ann\\lm.arpa", "…/lm.arpa"),
        ("https://ann:secret@host.example/a/train.jsonl?signature=x/y", "…/train.jsonl"),
        ("https://ann:secret@host.example", "…/"),
        ("http://[::1]:80/a/b.csv?signature=x", "…/b.csv"),
        ([{"path": "/home/ann/a.csv", "weight": 2}], [{"path": "…/a.csv", "weight": 2}]),
        ("muon", "muon"),
    ],
)
def test_settings_are_shown_without_paths(value, shown):
    settings = {"data.train": value, "output_dir": "exp", "decoding.hotwords": ["Ann Lee", "Bob"]}
    assert shareable_settings(settings) == {"data.train": shown, "decoding.hotwords": "2 phrases"}


def test_a_sweeps_folders_give_no_path_away(runs):
    names = ["/a/data.train=_home_ann_a.csv-0123abcd", "/a/optim.lr=1e-3", "/b/optim.lr=1e-3"]
    logs = [replace(read_run(str(runs[0])), name=name) for name in names]
    assert labels_of(logs) == ["run 0123abcd (1)", "optim.lr=1e-3 (2)", "optim.lr=1e-3 (3)"]


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path, page, runs):
    command("report", *runs, "--out", tmp_path / "both.html", "--png", tmp_path / "both.png", "--no-audio").succeeded()
    page.goto((tmp_path / "both.html").as_uri())
    assert page.locator("#settings td:first-child").all_inner_texts() == ["use_fp16", "optim.lr"]
    assert "stopped, step 5" in page.locator("#runs").inner_text()
    assert "Loss scale" in page.locator("figcaption").all_inner_texts()
    assert page.locator("audio, b").count() == 0
    assert all(colour in page.locator("figure svg").first.inner_html() for colour in ("#1f77b4", "#ff7f0e"))
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_rates_without_case_and_punctuation_are_drawn_if_they_differ(tmp_path, page, runs):
    shutil.copy(runs[0] / "config.yaml", tmp_path)
    rows = read_rows(runs[0] / "metrics.jsonl")
    write_rows(tmp_path / "metrics.jsonl", [row | {"plain_cer": 1.0} if "cer" in row else row for row in rows])
    command("report", tmp_path).succeeded()
    page.goto((tmp_path / "report.html").as_uri())
    assert "CER without case, punctuation (%)" in page.locator("figcaption").all_inner_texts()


def test_a_long_log_gives_a_small_page_with_true_means(tmp_path, runs):
    shutil.copy(runs[0] / "config.yaml", tmp_path)
    row = read_rows(runs[0] / "metrics.jsonl")[0]
    with (tmp_path / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(row | {"step": step, "loss": 2.0 * step}) + "\n" for step in range(1, 100_000))
    steps, losses = read_run(str(tmp_path)).curves["loss", ""].points()
    assert MOST_POINTS / 2 <= len(steps) <= MOST_POINTS
    assert (steps[0], losses) == (128.5, [2 * step for step in steps])
    command("report", tmp_path).succeeded()
    assert (tmp_path / "report.html").stat().st_size < 200_000
    command("report", tmp_path / "nowhere").refused("metrics.jsonl")


def train_with_mlflow(arguments):
    import os

    folder = next(each for each in arguments if each.startswith("output_dir=")).partition("=")[2]
    os.environ.update(
        MLFLOW_TRACKING_URI=f"file://{folder}/store", MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true"
    )
    train_main(arguments)


def test_rank_0_alone_logs_to_a_tracker(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "train.max_steps=3").train(
        "train.trackers=[mlflow]", processes=2, entry=train_with_mlflow
    )
    (logged,) = tmp_path.glob("store/**/metrics/train/loss")
    assert [float(line.split()[1]) for line in logged.read_text().splitlines()] == run.column("loss")
    (data,) = tmp_path.glob("store/**/params/data.train")
    assert data.read_text() == f"…/{train_set.name}"
    run.attempt("train.trackers=[wand]").refused("Did you mean 'wandb'")


def test_tensorboard_shows_an_unbroken_run_and_its_folder_may_be_deleted(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "train.tensorboard=true", "train.max_steps=6", "checkpoint.interval=2")
    run.attempt(fault="SIGKILL:4")
    events = EventAccumulator(str(run.train().folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [each.step for each in events] == run.column("step")
    assert [each.value for each in events] == pytest.approx(run.column("loss"))
    run.train("train.max_steps=9", fault="shell:7", shell=f"rm -r {tmp_path}/tensorboard")
    assert "Traceback" not in run.last.err


def test_the_page_is_current_during_a_run_and_after_a_stop(page, tmp_path, train_set):
    run = PlainRun(
        tmp_path / "run", train_set, "data.valid_share=0.2", "train.validate_interval=2", "train.report=true"
    )
    run.train(fault="shell:3", shell=f"cp {run.folder}/report.html {tmp_path}/then.html; kill -TERM $PPID")
    for file, state in ((tmp_path / "then.html", "running, step 2"), (run.folder / "report.html", "stopped, step 3")):
        page.goto(file.as_uri())
        assert state in page.locator("#runs").inner_text()
        assert "the held-out part of train, step 2" in page.locator("#runs").inner_text()
    assert "validation on the held-out part of train" in run.last.err


def test_the_verdict_is_at_the_top(page, tmp_path, trained, runs, train_set):
    start = (f"init_from.path={trained.folder}", f"data.valid={runs[0].parent}/valid.jsonl", "optim.lr=0.3")
    result = (
        PlainRun(tmp_path, train_set, *start, "train.max_steps=4", "train.report=true")
        .train("train.validate_first=auto", "checkpoint.final=last")
        .result()
    )
    page.goto((tmp_path / "report.html").as_uri())
    sentences = [result["summary"], *result["kept"], result["advice"]]
    assert page.locator("h1 + #outcome .verdict").inner_text() == " ".join(sentences)
    assert f"{result['final']['plain_wer']:.2f}" in page.locator(".chosen").inner_text()
    assert page.locator("#outcome dl").count() == 3
    assert page.locator("img, b, i, script:not([src])").count() == 0


def test_the_page_says_what_was_kept_and_cuts_the_paths_in_the_sets_names(tmp_path, trained, train_set, valid_set):
    ann, bob = (shutil.copytree(valid_set.parent, tmp_path / name / "calls") for name in ("ann-lee", "bob-roe"))
    kept = tone_corpus(tmp_path / "kept", 40, seed=3, name="old")
    data = (
        f"data.valid=[{ann / valid_set.name},{bob / valid_set.name}]",
        f"data.keep=[{{path:{kept},name:{tmp_path}/cy-doe/of/old}}]",
    )
    settings = ("train.max_steps=1", "train.validate_first=auto", "checkpoint.final=last", "train.report=true")
    run = PlainRun(tmp_path / "run", train_set, f"init_from.path={trained.folder}", *data, *settings).train()
    text = (run.folder / "report.html").read_text()
    assert run.result()["validated_on"] == "ann-lee/calls/valid"
    assert not [name for name in ("ann-lee", "bob-roe", "cy-doe", str(tmp_path)) if name in text]
    assert "Validation on …/calls/valid (1), with" in text
    assert "final/ on …/calls/valid (2)" in text
    (sentence,) = run.result()["kept"]
    assert f"…/of/old (3): {escape(sentence.partition(': ')[2])}" in text
