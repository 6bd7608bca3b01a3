"""No local path and no transcript is in a model folder or an export, and the model still opens without them."""

import json
import shutil
import sys

import pytest

from tests.support.corpora import read_rows, write_rows
from tests.support.harness import CHECKOUT, PlainRun, Run, assert_identical, command

FOLDER = "quokka-clinic"
TRANSCRIPT = "dad cab bad"


@pytest.fixture
def home(tmp_path, train_set):
    """A private folder with a corpus, in which each transcript has the same private words."""
    home = tmp_path / FOLDER
    shutil.copytree(train_set.parent, home / "data")
    rows = [row | {"text": TRANSCRIPT} for row in read_rows(train_set)]
    write_rows(home / "data/train.jsonl", rows[:20])
    write_rows(home / "data/valid.jsonl", rows[20:22])
    return home


def leaks(home, *folders):
    found = []
    for folder in folders:
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files
        secrets = (FOLDER, str(home.parent.parent), sys.prefix, str(CHECKOUT), TRANSCRIPT, TRANSCRIPT.replace(" ", "▁"))
        for file in files:
            content = file.read_bytes()
            found += [f"{file.relative_to(home)}: {secret}" for secret in secrets if secret.encode() in content]
    return found


def models_of(run, home):
    command("average", run.folder, home / "average", "--last", 1).succeeded()
    return [run.folder / "final", run.checkpoint() / "model", home / "average"]


def local_copy(source, home):
    """A base model whose configs remember where they were loaded from, as those of a Trainer's checkpoint do."""
    base = shutil.copytree(source, home / source.name)
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")):
        if (base / name).exists():
            values = json.loads((base / name).read_text())
            (base / name).write_text(json.dumps(values | {key: f"{home}/earlier"}))
    return base


def train(run, home, *settings):
    data = (f"data.train={home}/data/train.jsonl", f"data.valid={home}/data/valid.jsonl")
    return run.train(*data, "train.max_steps=1", "train.validate_first=true", *settings)


@pytest.mark.parametrize(
    ("family", "base", "settings", "exports"),
    [
        ("whisper", "whisper", "model.lora.rank=2", ["hf", "hf --adapter"]),
        pytest.param("wav2vec2", "wav2vec2", "", ["hf"], marks=pytest.mark.slow),
        pytest.param("wav2vec2", "wav2vec2", "tokenizer=bpe", ["onnx", "sherpa"], marks=pytest.mark.exhaustive),
        pytest.param("speech_llm", "llama", "model.encoder={home}/whisper", [], marks=pytest.mark.slow),
        pytest.param("general", "parakeet_tdt", "model.lora.rank=2", ["hf", "hf --adapter"], marks=pytest.mark.slow),
        pytest.param("general", "qwen3_asr", "model.lora.rank=2", ["hf", "hf --adapter"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_fine_tune_of_a_local_model(home, hub, new_run, general_run, recogniser, family, base, settings, exports):
    if family == "general":
        run = general_run(home / "run", base)
        source = recogniser(base)
    else:
        run = new_run(home / "run", family)
        source = hub / base
    if family == "speech_llm":
        local_copy(hub / "whisper", home)
    train(run, home, f"model.pretrained={local_copy(source, home)}", *settings.format(home=home).split())
    folders = models_of(run, home)
    for number, options in enumerate(exports):
        folders.append(home / f"export{number}")
        command("export", run.folder, folders[-1], "--format", *options.split()).succeeded()
    assert leaks(home, *folders) == []


@pytest.mark.slow
def test_a_model_of_ours_with_a_start_a_teacher_and_an_ngram(home, trained, train_set):
    start = shutil.copytree(trained.folder / "final", home / "start")
    command("ngram", home / "data/train.jsonl", home / "lm.arpa").succeeded()
    sources = (f"init_from.path={start}", "objective=distill", f"objective.teacher={start}")
    frozen = ("model.family=conformer", "model.freeze=[encoder]", "checkpoint.excludes=[encoder]")
    run = PlainRun(home / "run", train_set, *sources, *frozen, "decoding.method=ctc_beam")
    named = f"data.train=[{{path:{home}/data/train.jsonl,name:{home}/data}}]"
    train(run, home, f"decoding.lm={home}/lm.arpa", named)
    folders = models_of(run, home)
    assert leaks(home, *folders) == []
    for folder in folders:
        result = json.loads(command("evaluate", folder, home / "data/valid.jsonl", "--json").succeeded().out)
        assert result["decoding"]["lm"] == f"{home}/lm.arpa"


@pytest.mark.slow
def test_a_tokenizer_that_was_trained_elsewhere(home, train_set):
    import sentencepiece

    (home / "text").write_text(f"{TRANSCRIPT}\n" * 20)
    sentencepiece.SentencePieceTrainer.train(
        input=home / "text", model_prefix=home / "pieces", vocab_size=8, self_test_sample_size=2, minloglevel=2
    )
    run = train(Run(home / "run", train_set, f"tokenizer.path={home}/pieces.model"), home)
    assert leaks(home, *models_of(run, home)) == []
    train(run, home, "train.max_steps=2")


def test_a_model_opens_and_resumes_in_its_run_and_asks_for_its_base_elsewhere(home, hub, new_run, monkeypatch):
    base = local_copy(hub / "whisper", home)
    clip = next(home.glob("data/*.wav"))
    unbroken = new_run(home / "unbroken", "whisper", "model.lora.rank=2", f"model.pretrained={base}")
    run = unbroken.again(home / "run").train("train.max_steps=1")
    copy = shutil.copytree(run.folder / "final", home / "shared/model")
    expected = command("transcribe", copy, clip).succeeded().out

    monkeypatch.setenv("ASR_TRAIN_CACHE", str(home / "another-user"))
    assert command("transcribe", run.folder, clip).succeeded().out == expected
    assert FOLDER not in command("transcribe", copy, clip).refused("--weights-from").err.replace(str(copy), "")
    assert command("transcribe", copy, clip, "--weights-from", base).succeeded().out == expected
    assert_identical(run.train("train.max_steps=2"), unbroken.train("train.max_steps=2"))


def test_a_label_confirms_no_guess_at_its_path(home, hub, new_run, monkeypatch):
    """Another user who tries the right path gets another label."""
    labels = []
    for user, name in (("ann", "first"), ("ann", "second"), ("bob", "third")):
        monkeypatch.setenv("ASR_TRAIN_CACHE", str(home / user))
        run = new_run(home / name, "whisper", "model.lora.rank=2").train("train.max_steps=1")
        labels.append(json.loads((run.folder / "final/model.json").read_text())["model"]["pretrained"])
    assert labels[0] == labels[1] != labels[2]
