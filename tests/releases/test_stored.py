"""Runs, models and shards that releases wrote are opened, decoded and resumed. freeze.py made them."""

import json
import os
import re
import shutil

import pytest

from asr_train.cli.main import main
from tests.releases import archive
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import Job

RECORDS = {
    (release, case): record for release in archive.RELEASES for case, record in archive.recorded(release).items()
}
EXTENDED = [key for key, record in RECORDS.items() if "metrics_of_extension" in record]
# The others go on by `asr-train resume`. A command is repeated only if the CHANGELOG has no upgrade step for it.
RESUMED_BY_THEIR_COMMAND = {
    "314cd22": ("hybrid", "whisper_lora", "own", "distill"),
    "76b645f": ("ctc", "streaming", "whisper_lora", "speech_llm", "own", "pretrained_tdt_grown", "distill", "dpo"),
}


def asr_train(project, *commands):
    """Runs each command in the project's folder, in one process and with the project's own cache."""
    commands = [[str(word) for word in command] for command in commands]
    return Job(_run_in, project, commands, env={"ASR_TRAIN_CACHE": project / "cache"}).wait().succeeded()


def _run_in(project, commands):
    os.chdir(project)
    for arguments in commands:
        main(arguments)


def transcribe(model, data="data/valid.jsonl"):
    return ["transcribe", model, data, "--json", "--trust-code", "--no-speech-detector"]


def rows_of(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


def assert_holds(found, expected, where="rows"):
    """Numbers may differ by the rounding of another CPU, and mappings may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{where}: {found}, not {expected}"
        for place, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_holds(one, other, f"{where}[{place}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=2e-4, abs=1e-6), where
    else:
        assert found == expected, where


def without(row, *keys):
    return {key: value for key, value in row.items() if key not in keys}


def mended(transcript, found):
    """What must still hold of a release's transcript. Its random decoders met faults that have been mended."""
    text = transcript["text"]
    if re.fullmatch(r"(\w)\1{20,}", text) and found["text"] == text[0]:  # a loop's phrase is kept once
        return without(transcript, "text", "score", "confidence")
    if text.startswith(")"):  # marks take none of a word's time
        timed = transcript.keys() & {"words", "segments"}  # the first release gave Whisper no times
        spans = {key: [without(span, "start") for span in transcript[key]] for key in timed}
        return transcript | spans
    if not text and transcript["score"] == 0:  # Whisper's guesses were dropped or decoded again, with their scores
        return without(transcript, "score", "confidence")
    return transcript


def without_loops(metrics):
    """A validation's character errors are those of the loops, if they are several times the references' length."""
    return [without(row, "cer") if row.get("cer", 0) > 700 else row for row in metrics]


def metrics_after(run, step):
    return [row for row in read_rows(run / "metrics.jsonl") if row["step"] > step]


def interrupt(run, step):
    """Leaves the run as it was just after that step's checkpoint."""
    shutil.rmtree(run / "final")
    (run / "result.json").unlink(missing_ok=True)
    for checkpoint in run.glob("checkpoints/step-*"):
        if checkpoint.name != f"step-{step:09d}":
            shutil.rmtree(checkpoint)
    write_rows(run / "metrics.jsonl", [row for row in read_rows(run / "metrics.jsonl") if row["step"] <= step])


def resuming_command(release, case, project):
    if case in RESUMED_BY_THEIR_COMMAND[release]:
        return ["train", *RECORDS[release, case]["command"].format(project=project).split()]
    return ["resume", f"exp/{case}", "--trust-code"]


def averaged_steps(run):
    return json.loads((run / "final/model.json").read_text())["averaged_steps"]


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    """Each release's project, for the tests that only read it."""
    return {release: archive.unpack(release, tmp_path_factory.mktemp(release)) for release in archive.RELEASES}


@pytest.fixture
def project(tmp_path, release):
    return archive.unpack(release, tmp_path / "project")


@pytest.mark.parametrize(("release", "case"), RECORDS)
def test_a_final_model_and_a_checkpoint_give_the_releases_transcripts(untouched, release, case):
    record = RECORDS[release, case]
    checkpoint = f"exp/{case}/checkpoints/step-{record['checkpoint_step']:09d}"
    outcome = asr_train(untouched[release], transcribe(f"exp/{case}"), transcribe(checkpoint))
    found = rows_of(outcome)
    stored = record["transcripts"] + record["transcripts_of_checkpoint"]
    assert_holds(found, [mended(*pair) for pair in zip(stored, found, strict=True)])


@pytest.mark.parametrize(("release", "case"), RECORDS)
def test_an_interrupted_run_resumes_to_the_releases_losses(project, release, case):
    """The stored transcripts of a teacher are not what it would give again, so a second pass would fail this too."""
    record, run = RECORDS[release, case], project / "exp" / case
    averaged_by_the_release = averaged_steps(run)
    interrupt(run, record["checkpoint_step"])
    outcome = asr_train(project, resuming_command(release, case, project))
    assert f"step-{record['checkpoint_step']:09d}" in outcome.err
    assert_holds(metrics_after(run, record["checkpoint_step"]), without_loops(record["metrics"]))
    assert averaged_steps(run) == averaged_by_the_release


@pytest.mark.parametrize("release", ["76b645f"])
def test_a_run_that_validated_on_its_training_clips_goes_on_and_says_so(project, release):
    record = RECORDS[release, "small_v2"]
    run = project / "exp/small_v2"
    interrupt(run, record["checkpoint_step"])
    (path,) = run.glob("checkpoints/step-*/meta.json")
    meta = json.loads(path.read_text())
    fingerprint = meta["identity"]["fingerprint"]
    fingerprint["data.valid[0]"] = fingerprint["data.train[0]"]
    path.write_text(json.dumps(meta))
    resume = ["resume", "exp/small_v2", "data.valid=data/train.jsonl"]
    outcome = asr_train(project, resume)
    steps = [row for row in metrics_after(run, record["checkpoint_step"]) if row["split"] == "train"]
    assert_holds(steps, [row for row in record["metrics"] if row["split"] == "train"])
    title = "train (not held out: 8 of its 8 clips are trained on)"
    assert f"validation on {title}" in outcome.err
    longer = [*resume, f"train.max_steps={record['steps'] + 1}"]  # now from a checkpoint of today's
    asr_train(project, longer, ["report", run])
    result = json.loads((run / "result.json").read_text())
    assert (result["validated_on"], result["held_out"]) == (title, False)
    assert title in (run / "report.html").read_text()
    assert "WER" not in (run / "final/README.md").read_text()


@pytest.mark.parametrize(("release", "case"), EXTENDED)
def test_a_finished_run_is_extended_to_the_releases_losses(project, release, case):
    record = RECORDS[release, case]
    expected = record["metrics_of_extension"]
    asr_train(project, [*resuming_command(release, case, project), f"train.max_steps={expected[-1]['step']}"])
    assert_holds(metrics_after(project / "exp" / case, record["steps"]), expected)


@pytest.mark.parametrize("release", archive.RELEASES)
def test_packed_shards_hold_the_audio_of_their_manifest(untouched, release):
    commands = [transcribe("exp/ctc", data) for data in ("data/shards", "data/train.jsonl")]
    rows = rows_of(asr_train(untouched[release], *commands))
    heard = [{key: row[key] for key in ("id", "text", "score")} for row in rows]
    from_shards, from_files = heard[:8], heard[8:]
    assert_holds(sorted(from_shards, key=lambda row: row["id"]), from_files)


@pytest.mark.parametrize("release", archive.RELEASES)
def test_a_fixture_names_no_folder_of_the_machine_that_made_it(release):
    content = archive.decompressed(release)
    assert archive.NEUTRAL_ROOT.encode() in content
    for folder in (b"/tmp/", b"/work/", b"/home/", b"/root/"):
        assert folder not in content
