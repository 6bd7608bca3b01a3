"""No command writes over what it did not make."""

import json
import os
import random
import resource
import shutil
import stat
import subprocess
import sys

import pytest

from asr_train.cli.arguments import command_parser
from asr_train.cli.main import main
from asr_train.core.errors import UserError
from asr_train.storage.writing import STAGING, new_folder
from tests.support.corpora import read_rows, tone_corpus
from tests.support.harness import SMALL, Job, command, contents, finish, program

# Each output of each command, with the command's inputs.
FILES = {
    "evaluate run valid.jsonl --method ctc_beam --lm words.arpa --hypotheses {}": "run valid.jsonl words.arpa",
    "evaluate run valid.jsonl --alignments {}": "run valid.jsonl",
    "score ref.txt hyp.txt --alignments {}": "ref.txt hyp.txt",
    "ngram valid.jsonl ref.txt {}": "valid.jsonl ref.txt",
    "align run valid.jsonl {}": "run valid.jsonl",
    "audit run valid.jsonl --page {}": "run valid.jsonl",
    "audit run valid.jsonl --clean {}": "run valid.jsonl",
    "compare ref.txt hyp.txt --on valid.jsonl --glossary terms.txt --page {}": "valid.jsonl hyp.txt terms.txt",
    "report run --no-audio --out {}": "run",
    "report run --no-audio --out /dev/null --png {}": "run",
}
FOLDERS = {
    "pack valid.jsonl {}": "valid.jsonl",
    "average run {}": "run",
    "adapt run {} --text ref.txt": "run ref.txt",
    "export {hub}/wav2vec2 {} --format hf": "",
}
TRAINING = {f"train {' '.join(SMALL)} data.train=valid.jsonl init_from.path=run/final output_dir={{}}": "valid.jsonl"}


@pytest.fixture
def project(tmp_path, trained, monkeypatch):
    shutil.copytree(trained.folder, tmp_path / "run")
    rows = read_rows(tone_corpus(tmp_path, 4, name="valid"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ref.txt").write_text("".join(f"{row['id']}\t{row['text']}\n" for row in rows))
    (tmp_path / "terms.txt").write_text("ab\n")
    command("evaluate", "run", "valid.jsonl", "--hypotheses", "hyp.txt").succeeded()
    command("ngram", "valid.jsonl", "words.arpa").succeeded()
    return tmp_path


def aimed(template, target, hub=None):
    return [word.format(target, hub=hub) for word in template.split()]


def test_every_output_option_is_listed_here():
    (commands,) = (action.choices for action in command_parser()._actions if action.choices)
    options = {
        (name, *action.option_strings)
        for name, parser in commands.items()
        for action in parser._actions
        if action.metavar in ("OUT", "FILE") and action.dest not in ("hotwords", "glossary", "lm", "text")  # only read
    }
    words = [template.split() for template in (*FILES, *FOLDERS)]
    assert options == {
        (each[0], *(word for word in each[each.index("{}") - 1 :][:1] if "--" in word)) for each in words
    }


@pytest.mark.parametrize("seed", range(2))
def test_no_byte_of_an_input_or_of_a_foreign_file_changes(project, hub, seed):
    draw = random.Random(seed)
    (project / "foreign.txt").write_bytes(draw.randbytes(draw.randint(1, 200)))
    (project / "foreign").mkdir()
    for name in draw.sample(["config.yaml", "metrics.jsonl", "result.json", "report.html", "final", "checkpoints"], 2):
        (project / "foreign" / name).write_text("mine")
    in_the_run = [path for path in (project / "run").rglob("*") if path.is_file()]
    spellings = []
    for template, inputs in (FILES | FOLDERS | TRAINING).items():
        targets = [project / name for name in (*inputs.split(), "foreign.txt", "foreign")]
        targets += draw.sample(in_the_run, 3) + draw.sample(sorted(project.glob("*.wav")), 1)
        for target in (*targets, project / "run/final", project / "run/checkpoints", project / "run/skipped.jsonl"):
            link = project / f"link-{len(spellings)}"
            link.hardlink_to(
                target
            ) if target.is_file() and target.stat().st_size and draw.random() < 0.5 else link.symlink_to(target)
            spellings.append(
                (template, draw.choice([target, os.path.relpath(target), f"run/../{os.path.relpath(target)}", link]))
            )
        spellings.append((template, ""))
    before = contents(project)
    for template, target in spellings:
        outcome = command(*aimed(template, target, hub))
        assert (outcome.status, "Traceback" in outcome.err) == (2, False), (template, target, outcome.err)
    assert contents(project) == before


@pytest.mark.parametrize("template", FILES)
def test_a_file_is_written_again_through_its_link_and_only_a_page_is_replaced(project, template):
    target = project / "target"
    (project / "out").symlink_to("target")
    command(*aimed(template, "out")).succeeded()
    target.chmod(0o640)
    first = target.read_bytes()
    for name in ("valid.jsonl", "ref.txt", "run/metrics.jsonl"):
        lines = (project / name).read_text().splitlines(keepends=True)
        (project / name).write_text("".join(lines[: len(lines) * 3 // 4]))
    command(*aimed(template, "out")).succeeded()
    assert target.read_bytes() != first
    assert (project / "out").is_symlink()
    assert {stat.S_IMODE(path.stat().st_mode) for path in project.glob("target*")} == {0o640}
    kept = [path.read_bytes() for path in project.glob("target.*")]
    if first.startswith(b"<!doctype html>"):
        assert not kept
    else:
        assert kept == [first]


def test_the_same_result_leaves_the_file_as_it_is(project):
    before = (project / "hyp.txt").stat().st_mtime_ns
    command("evaluate", "run", "valid.jsonl", "--hypotheses", "hyp.txt").succeeded()
    assert (project / "hyp.txt").stat().st_mtime_ns == before
    assert not list(project.glob("hyp.txt.*"))


def test_a_file_of_ours_that_was_edited_or_is_of_another_kind_is_not_lost(project):
    command("score", "ref.txt", "ref.txt", "--alignments", "hyp.txt").refused("not a file of alignments")
    edited = (project / "hyp.txt").read_text().replace("\n", " corrected\n")
    (project / "hyp.txt").write_text(edited)
    assert "hyp.txt.earlier" in command("evaluate", "run", "valid.jsonl", "--hypotheses", "hyp.txt").succeeded().err
    assert (project / "hyp.txt.earlier").read_text() == edited


def test_outputs_are_checked_before_the_work(project):
    (project / "run/final/model.safetensors").write_text("would be an error")
    evaluate = ["evaluate", "run", "valid.jsonl", "--hypotheses"]
    command(*evaluate, "no/folder").refused("its folder does not exist")
    command(*evaluate, "same", "--alignments", "./same").refused("named for two outputs")
    command("export", "run", "valid.jsonl/below", "--format", "onnx").refused("is a file")


def test_a_table_in_a_data_folder_is_an_input(project):
    (project / "kaldi").mkdir()
    (project / "kaldi/wav.scp").write_text(
        "".join(f"{row['id']} ../{row['audio']}\n" for row in read_rows(project / "valid.jsonl"))
    )
    shutil.copy(project / "ref.txt", project / "kaldi/text")
    command("evaluate", "run", "kaldi", "--hypotheses", "kaldi/wav.scp").refused("among this command's data")
    command("evaluate", "run", "kaldi", "--hypotheses", "kaldi/text").refused("is read by this command")
    for _ in range(2):
        command("evaluate", "run", "kaldi", "--hypotheses", "kaldi/hyp").succeeded()
    (project / "kaldi/hyp").write_text("a\tmine\n")
    command("evaluate", "run", "kaldi", "--hypotheses", "kaldi/hyp").refused("among this command's data")
    assert (project / "kaldi/hyp").read_text() == "a\tmine\n"
    command("evaluate", "run", "kaldi/wav.scp", "--hypotheses", "kaldi/text").refused("is read by this command")


def test_standard_output_can_be_named(project):
    with (project / "log").open("a") as log:
        print("earlier", file=log, flush=True)
        subprocess.run(
            [sys.executable, "-m", "asr_train.cli", "ngram", "ref.txt", "/dev/stdout"], stdout=log, check=True
        )
    assert (project / "log").read_text().startswith("earlier\n\\data\\")


def test_saving_a_language_model_keeps_the_users(project):
    (project / "run/final/lm.arpa").write_text("mine")
    options = ("--method", "ctc_beam", "--lm", "words.arpa", "--save-decoding")
    for _ in range(2):
        command("evaluate", "run", "valid.jsonl", *options).succeeded()
    assert {path.name: path.read_text() for path in project.glob("run/final/lm*")} == {
        "lm.arpa": (project / "words.arpa").read_text(),
        "lm.arpa.earlier": "mine",
    }


def with_umask(arguments):
    os.umask(0o027)
    main(arguments)


@pytest.mark.parametrize("template", [*FOLDERS, *TRAINING])
def test_a_linked_folder_is_filled_and_the_umask_holds(project, hub, template):
    (project / "disk").mkdir()
    (project / "out").symlink_to("disk")
    inode = (project / "disk").stat().st_ino  # a mount point could not be replaced either
    Job(with_umask, aimed(template, "out", hub) + ["train.max_steps=1"] * (template in TRAINING)).wait().succeeded()
    assert ((project / "out").is_symlink(), (project / "disk").stat().st_ino) == (True, inode)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (project / "disk").rglob("*")}
    assert modes - {(True, 0o750)} == {(False, 0o640)}
    assert not list(project.rglob(f"*{STAGING}*"))


def test_mount_points_are_written_to(project):
    """In a namespace of its own: a folder of another file system, a mounted file, and a disk that is really full."""
    for name in ("mounted", "small"):
        (project / name).mkdir()
    for name in ("file", "mounted.arpa"):
        (project / name).touch()
    mounts = "mount -t tmpfs none mounted && mount -t tmpfs -o size=8k none small && mount --bind file mounted.arpa"
    if not shutil.which("unshare") or finish(program("unshare", "-rm", "sh", "-c", mounts, cwd=project)).status:
        pytest.skip("this machine lets no process mount a file system of its own")
    script = "asr-train pack valid.jsonl mounted && asr-train check mounted && asr-train ngram ref.txt mounted.arpa"
    outcome = finish(
        program("unshare", "-rm", "sh", "-c", f"{mounts} && {script} && asr-train pack mounted small", cwd=project)
    )
    assert "4 usable utterances" in outcome.refused("Cannot write", "No space left").out
    assert (project / "file").read_text().startswith("\\data\\")


def on_a_full_disk(arguments):
    sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    sys.dont_write_bytecode = True  # a late import would leave a truncated .pyc, and break every later one
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, hard))
    outcome = command(*arguments)
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    outcome.refused("Cannot write", "Free some space")


@pytest.mark.parametrize(
    "template", [*FILES, *FOLDERS, "evaluate run valid.jsonl --method ctc_beam --lm words.arpa --save-decoding"]
)
def test_a_full_disk_gives_a_message_and_leaves_nothing(project, hub, template):
    before = contents(project)
    Job(on_a_full_disk, aimed(template, "out", hub)).wait().succeeded()
    assert contents(project) == before


def test_a_full_disk_under_standard_output(project):
    if not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("there is no /dev/full")
    finish(program("sh", "-c", "asr-train list valid.jsonl > /dev/full", cwd=project)).refused("No space left")


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_has_one_writer_and_a_killed_one_is_no_obstacle(project, exists):
    if exists:
        (project / "out").mkdir()
    with pytest.raises(ZeroDivisionError), new_folder(project / "out") as staged:
        Job(main, ["pack", "valid.jsonl", "out"]).wait().refused("Another command is writing")
        shutil.copytree(staged.parent, project / "as a kill leaves it")
        raise ZeroDivisionError
    (project / "as a kill leaves it/content/half").touch()
    (project / "as a kill leaves it").rename(staged.parent)
    command("pack", "valid.jsonl", "out").succeeded()
    assert sorted(path.name for path in (project / "out").iterdir()) == ["data.list", "index.jsonl", "shard-000000.tar"]


def test_what_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(UserError, match="filled by something else"), new_folder(tmp_path / "out"):
        (tmp_path / "out").write_text(json.dumps("mine"))
    assert (tmp_path / "out").read_text() == '"mine"'
