"""What the command line answers without waiting for torch."""

import sys

import pytest

from tests.support.harness import finish, program

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from asr_train.cli.main import main; main()"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train optim.lrr=1", "optim.lr"),
        ("train model=whisper model.langauge=en", "model.language"),
        ("train model=speech_llm data.train=nowhere.jsonl", "nowhere.jsonl"),
        ("resume nowhere", "is not a folder"),
    ],
)
def test_a_mistake_in_the_config(tmp_path, arguments, words):
    finish(program(sys.executable, "-c", WITHOUT_TORCH, *arguments.split(), cwd=tmp_path)).refused(words)


def test_help_the_config_and_a_check(train_set):
    for arguments, words in (
        (["--help"], "transcribe"),
        (["train", "--cfg=job"], "seed:"),
        (["check", train_set], "utterances"),
    ):
        assert words in finish(program(sys.executable, "-c", WITHOUT_TORCH, *arguments)).succeeded().out.lower()
