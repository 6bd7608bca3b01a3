"""The language is the call's, then the row's, then the model's, and else is detected."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr

from asr_train.api import UserError, evaluate, load
from tests.support.corpora import read_rows, speak, write_rows
from tests.support.harness import PlainRun, command

RATE = 16000
TINY = "openai/whisper-tiny"
GERMAN = 59  # the first of some clips that whisper-tiny detects well
STRAY = 8  # one that it takes for English
CYRILLIC = re.compile("[а-я]")


def printed(*arguments):
    return [line.partition("\t")[2] for line in command("transcribe", *arguments).succeeded().out.splitlines()]


def relabelled(manifest, path, *languages):
    """The rows, with these languages in turn."""
    rows = [row | {"audio": str(manifest.parent / row["audio"])} for row in read_rows(manifest)]
    return write_rows(path, [row | {"language": languages[n % len(languages)]} for n, row in enumerate(rows)])


def samples_of(path):
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, RATE)


@pytest.fixture(scope="module")
def whisper():
    return load(TINY)


@pytest.fixture(scope="module")
def german(real_data):
    """Rows without a language, and without one in their names."""
    folder = real_data / "commonvoice/de"
    with (folder / "validated.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        {"id": f"clip{number}", "audio": str(folder / "clips" / row["path"]), "text": row["sentence"]}
        for number, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def english(real_data):
    rows = read_rows(real_data / "general/en-dev.jsonl")
    return [
        {"id": f"en{n}", "audio": str(real_data / "general" / row["audio"]), "text": row["text"]}
        for n, row in enumerate(rows)
    ]


def fine_tune(folder, rows, steps, *settings):
    """Returns the model folder."""
    data = (f"data.train={write_rows(folder / 'train.jsonl', rows)}", "data.step_seconds=10", "data.valid_share=0")
    clips_only = ("model.join_share=0", "model.split_seconds=null")
    updates = ("optim.lr=1e-5", "schedule.warmup_steps=1", f"train.max_steps={steps}", "checkpoint.final=last")
    command("train", "model=whisper", *data, *clips_only, *updates, *settings, f"output_dir={folder}/run").succeeded()
    return folder / "run/final"


@pytest.mark.slow
def test_a_fine_tune_in_english_still_writes_german(tmp_path, english, german):
    model = fine_tune(tmp_path, english[:3], 3, "model.language=en")
    clip = german[GERMAN]["audio"]
    (told,) = printed(model, clip, "--language=de")
    assert printed(model, clip) == [told]
    assert printed(model, clip, "--language=auto") == [told]
    command("export", model, tmp_path / "hf", "--format=hf").succeeded()
    assert printed(tmp_path / "hf", clip) == [told]


@pytest.mark.slow
def test_the_start_detects_the_language_of_training_data_and_one_that_it_cannot_detect_is_kept(
    tmp_path, real_data, german
):
    rows = read_rows(real_data / "amharic/dev.jsonl")[:3]
    rows = [{"id": row["id"], "audio": str(real_data / "amharic" / row["audio"]), "text": row["text"]} for row in rows]
    for name, data, expected in (("de", german[GERMAN : GERMAN + 3], True), ("am", rows, False)):
        (tmp_path / name).mkdir()
        state = json.loads((fine_tune(tmp_path / name, data, 1) / "model.json").read_text())["state"]
        assert (state["language"], state.get("language_is_prior", False)) == (name, expected)


def test_detected_languages_are_kept_for_a_resume(tmp_path, hub, train_set):
    def run(name):
        model = ("model=whisper", f"model.pretrained={hub}/whisper", "model.language=auto")
        return PlainRun(tmp_path / name, train_set).with_model(*model)

    resumed = run("resumed").train("train.max_steps=1").train("train.max_steps=2")
    assert "to make" not in resumed.last.err
    assert resumed.column("loss") == run("straight").train("train.max_steps=2").column("loss")
    shutil.rmtree(resumed.folder / "checkpoints")
    shutil.rmtree(resumed.folder / "final")
    anew = run("resumed").train("train.max_steps=1", "model.language=de")
    assert "finds that" not in anew.train("train.max_steps=2", "model.language=de").last.err


@pytest.mark.parametrize("name", ["conformer", "whisper", "wav2vec2", "parakeet_tdt", "moonshine", "qwen3_asr", "mms"])
def test_every_model_refuses_an_unknown_language(name, trained, hub, recogniser):
    folders = {"conformer": trained.folder, "whisper": hub / "whisper", "wav2vec2": hub / "wav2vec2"}
    model = load(folders.get(name) or recogniser(name))
    with pytest.raises(UserError, match="klingon"):
        model.transcribe(speak("ab"), language="klingon")
    model.transcribe(speak("ab"), language="English")


def test_the_call_goes_before_the_row(tmp_path, hub, valid_set):
    model = hub / "whisper"
    labelled = {code: relabelled(valid_set, tmp_path / f"{code}.jsonl", code) for code in ("en", "de")}
    assert printed(model, labelled["en"]) != printed(model, labelled["de"])
    assert printed(model, labelled["en"], "--language=de") == printed(model, labelled["de"])
    assert evaluate(model, labelled["en"], language="de")["cer"] == evaluate(model, labelled["de"])["cer"]
    for data in labelled.values():
        assert printed(model, data, "--language=auto") == printed(model, valid_set)


def test_each_call_has_its_own_language(hub):
    model = load(hub / "whisper", language="zh")
    clips = [speak("ab"), speak("dab c")]
    chinese = model.transcribe(clips)
    assert model.transcribe(clips, language="de") == load(hub / "whisper").transcribe(clips, language="de") != chinese
    assert model.transcribe(clips) == chinese


def test_mms_takes_the_adapter_of_each_row(tmp_path, recogniser, two_clips):
    model = recogniser("mms")
    mixed = printed(model, relabelled(two_clips, tmp_path / "mixed.jsonl", "en", "fa"))
    assert mixed == [printed(model, two_clips, "--language=eng")[0], printed(model, two_clips, "--language=fas")[1]]


@pytest.mark.slow
@pytest.mark.parametrize("pause", [1, 25])
def test_each_stretch_of_speech_is_in_its_own_language(whisper, english, german, pause):
    first = samples_of(english[0]["audio"])
    second = samples_of(german[GERMAN]["audio"])
    heard = whisper.transcribe(np.concatenate([first, np.zeros(pause * RATE, np.float32), second])).lower()
    for samples, language in ((first, "en"), (second, "de")):
        words = re.findall(r"\w+", whisper.transcribe(samples, language=language).lower())
        assert sum(word in re.findall(r"\w+", heard) for word in words) > 0.6 * len(words)


@pytest.mark.slow
def test_a_doubtful_clip_is_in_the_language_of_its_corpus(tmp_path, whisper, english, german):
    stray = german[STRAY]
    assert whisper.transcribe(stray["audio"]) != whisper.transcribe(stray["audio"], language="de")
    data = write_rows(tmp_path / "de.jsonl", [*german[GERMAN : GERMAN + 7], stray, english[0]])
    entries = map(json.loads, command("audit", TINY, data, "--batch-seconds=60").succeeded().out.splitlines())
    heard = {entry["id"]: entry["heard"] for entry in entries}
    assert heard[stray["id"]] == whisper.transcribe(stray["audio"], language="de")
    assert heard[english[0]["id"]] == whisper.transcribe(english[0]["audio"], language="en")


@pytest.mark.parametrize("as_tokens", [False, True])
def test_the_language_and_task_of_a_generation_config_are_the_models_own(tmp_path, hub, valid_set, as_tokens):
    model = shutil.copytree(hub / "whisper", tmp_path / "model")
    config = json.loads((model / "generation_config.json").read_text())
    if as_tokens:
        config["forced_decoder_ids"] = [[1, config["lang_to_id"]["<|de|>"]], [2, config["task_to_id"]["translate"]]]
    else:
        config |= {"language": "german", "task": "translate"}
    (model / "generation_config.json").write_text(json.dumps(config))
    rows = read_rows(relabelled(valid_set, tmp_path / "de.jsonl", "de"))
    told = write_rows(tmp_path / "told.jsonl", [row | {"task": "translate"} for row in rows])
    assert printed(model, valid_set) == printed(hub / "whisper", told) != printed(hub / "whisper", valid_set)


def with_cyrillic(source, folder):
    """A copy of a small model in which two letters are Russian ones."""
    shutil.copytree(source, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    letters = str.maketrans("bc", "бц")
    pieces = tokenizer["model"]
    pieces["vocab"] = {piece.translate(letters): token for piece, token in pieces["vocab"].items()}
    pieces["merges"] = [[piece.translate(letters) for piece in pair] for pair in pieces["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("parakeet_tdt", "greedy"),
        ("parakeet_tdt", "transducer_beam"),
        ("parakeet_rnnt", "greedy"),
        ("parakeet_ctc", "greedy"),
        ("parakeet_ctc", "ctc_beam"),
    ],
)
def test_a_language_restricts_the_script(tmp_path, recogniser, valid_set, name, method):
    model = with_cyrillic(recogniser(name), tmp_path / "model")
    search = f"--method={method}"
    free = printed(model, valid_set, search)
    assert any(map(CYRILLIC.search, free))
    english = printed(model, valid_set, search, "--language=en")
    assert not any(map(CYRILLIC.search, english))
    assert any(english)
    mixed = printed(model, relabelled(valid_set, tmp_path / "mixed.jsonl", "en", "sr"), search)
    assert (mixed[::2], mixed[1::2]) == (english[::2], free[1::2])


def test_a_model_may_write_a_language_as_it_was_taught_to(tmp_path, train_set):
    rows = read_rows(relabelled(train_set, tmp_path / "train.jsonl", "ru"))
    run = PlainRun(tmp_path / "run", write_rows(tmp_path / "train.jsonl", rows), "model.family=conformer")
    model = load(run.train("train.max_steps=1").folder)
    assert model.transcribe(speak("ab"), language="ru") == model.transcribe(speak("ab"))
    with pytest.raises(UserError, match="none of its letters"):
        model.transcribe(speak("ab"), language="el")
