"""Text that is not what was said, whatever format it came in."""

import json

import pytest

from asr_train.core.utterance import AudioRef, Reason, Utterance
from asr_train.data.index.content import problems_of_text
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import PlainRun, Run, command


def reasons(text, language=None, task=None):
    return [each.reason for each in problems_of_text(Utterance("a", AudioRef(""), text, None, language, None, task))]


@pytest.mark.parametrize(
    "text",
    [
        "[00:00:01.000 --> 00:00:03.000] Close the gate.",
        "[1.00s -> 3.00s] Close the gate.",
        "1.000000\t3.000000\tClose the gate.",
        "0:04\nClose the gate.",
        "[00:04] Close the gate.",
        '["Close the gate.", "Go home."]',
        "{'text': 'Close the gate.'}",
        "<|en|><|0.00|>Close the gate.",
        "<i>Close</i> the gate.",
        "Tom &amp; Jerry",
        "Ann Lee  0:01\nClose the gate.",
        "0 46797 She had",
        "#NAME?",
        "Transcription: Close the gate.",
        "Déjà vu".encode().decode("latin-1"),
    ],
)
def test_what_is_plainly_not_speech(text):
    assert reasons(text) == [Reason.NOT_SPEECH]


@pytest.mark.parametrize(
    "text",
    [
        "It is 10:30.",
        "[music]",
        "<unk> yes [noise]",
        "if a<b and b>c",
        "Step 1: go",
        "NÃO É",
        "R&D; so",
        "{laugh} ok",
        "<laugh>no</laugh>",
        "from 2.5->3 percent",
    ],
)
def test_what_may_be_speech(text):
    assert not reasons(text)


def test_a_script_that_is_not_the_languages():
    assert reasons("Закройте ворота", "en") == [Reason.OTHER_SCRIPT]
    assert reasons("zakroyte vorota", "ru") == [Reason.ROMANISED]
    assert not reasons("Закройте ворота", "sr") + reasons("He said привет to us", "en")
    assert not reasons("Close the gate now.", "ru", "translate")


def test_check_names_such_rows_and_a_run_trains_on_them_only_if_told_to(tmp_path, rows):
    data = write_rows(tmp_path / "m.jsonl", [*rows[1:], rows[0] | {"text": "[0:04] a"}])
    (problem,) = json.loads(command("check", data, "--json").out)["problems"]
    assert (problem["id"], problem["reason"], problem["unusable"]) == (rows[0]["id"], Reason.NOT_SPEECH, True)
    run = Run(tmp_path / "run", data, "train.max_steps=1").train()
    assert [row["id"] for row in read_rows(run.folder / "skipped.jsonl")] == [rows[0]["id"]]
    assert "12 utterances" in run.again(tmp_path / "all", "data.check_text=false").train().last.err


@pytest.fixture
def translations(tmp_path, real_data):
    """English speech with German sentences."""
    german = [line.split("\t")[2] for line in (real_data / "commonvoice/de/validated.tsv").read_text().splitlines()[1:]]
    english = read_rows(real_data / "general/en-dev.jsonl")[:16]
    return [
        {"audio": str(real_data / "general" / row["audio"]), "text": text}
        for row, text in zip(english, german, strict=False)
    ]


def test_text_in_another_language_than_its_rows_state(tmp_path, translations):
    data = write_rows(tmp_path / "m.jsonl", [row | {"language": "en"} for row in translations])
    assert "language is en have text in de" in command("check", data).err


@pytest.mark.slow
def test_a_model_that_hears_another_language_than_the_texts_does_not_train(tmp_path, translations):
    data = write_rows(tmp_path / "m.jsonl", [row | {"language": "de"} for row in translations])
    checked = command("check", data, "--model", "openai/whisper-tiny")
    assert (checked.status, "the model hears en, and the text is in de" in checked.out) == (1, True)
    PlainRun(tmp_path / "run", data).with_model("model=whisper").attempt().refused("translations", "data.check_text")
