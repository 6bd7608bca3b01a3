"""Vocabularies that grow, and text that the tokenizer's own decoding makes."""

import json
import re
import sys

import pytest
import sentencepiece
import torch
import transformers

from asr_train.text.loading import load_tokenizer
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import CHECKOUT, PlainRun, Run, command, finish, program

UNTRAINED = ("optim.lr=1e-30", "train.max_steps=1")  # a step too small to change any weight


def respelt(folder, data, letters):
    rows = [row | {"audio": str(data.parent / row["audio"])} for row in read_rows(data)]
    table = str.maketrans(letters)
    return write_rows(folder / "new.jsonl", [row | {"text": row["text"].translate(table)} for row in rows])


def heard(model, data, *options):
    return command("transcribe", model, data, "--trust-code", *options).succeeded().out


@pytest.mark.parametrize("tokenizer", ["", "tokenizer=char"])
def test_new_characters_leave_every_transcript_as_it_was(tmp_path, hybrid, train_set, valid_set, tokenizer):
    data = respelt(tmp_path, train_set, {"a": "é", "b": "B"})
    run = hybrid.again(tmp_path / "run", f"data.train={data}", f"init_from.path={hybrid.folder}", *tokenizer.split())
    run.train(*UNTRAINED)
    assert "2 added: 'B', 'é'" in run.last.err
    assert not read_rows(run.folder / "skipped.jsonl")
    for method in ("greedy", "ctc_beam", "attention_beam", "rescoring"):
        assert heard(run.folder, valid_set, "--method", method) == heard(hybrid.folder, valid_set, "--method", method)


def test_a_default_models_transducer_grows_with_its_ctc_head(tmp_path, train_set):
    first = Run(tmp_path / "first", train_set).train("train.max_steps=1")
    data = respelt(tmp_path, train_set, {"a": "é"})
    grown = Run(tmp_path / "grown", data, f"init_from.path={first.folder}").train(*UNTRAINED).final()
    longer = {name: weight for name, weight in first.final().items() if weight.shape != grown[name].shape}
    assert {name.partition(".")[0] for name in longer} == {"ctc", "transducer"}
    for name, weight in longer.items():  # the new row comes before the blank's
        torch.testing.assert_close(torch.cat([grown[name][:-2], grown[name][-1:]]), weight, rtol=0, atol=1e-20)


def test_the_new_characters_are_learnt_and_a_resume_keeps_them(tmp_path, trained, train_set):
    data = respelt(tmp_path, train_set, {"a": "é"})
    run = PlainRun(tmp_path / "run", data, f"init_from.path={trained.folder}", "optim.lr=0.01", "train.max_steps=80")
    assert "é" in heard(run.train(fault="SIGTERM:9").train().folder, data)


def test_another_tokenizer_keeps_the_rows_of_the_pieces_that_it_shares(tmp_path, trained, train_set, valid_set):
    pieces = PlainRun(tmp_path / "bpe", train_set, f"init_from.path={trained.folder}", "tokenizer=bpe", *UNTRAINED)
    pieces.train("tokenizer.vocab_size=12")
    assert heard(pieces.folder, valid_set) == heard(trained.folder, valid_set)
    grown = PlainRun(tmp_path / "grown", respelt(tmp_path, train_set, {"d": "ü"}), f"init_from.path={pieces.folder}")
    assert heard(grown.train(*UNTRAINED).folder, valid_set) == heard(trained.folder, valid_set)
    tokenizer = load_tokenizer(grown.folder / "final")
    assert (len(tokenizer), tokenizer.decode(tokenizer.encode("aü d"))) == (13, "aü d")
    back = PlainRun(tmp_path / "char", train_set, f"init_from.path={grown.folder}", "tokenizer=char").train(*UNTRAINED)
    torch.testing.assert_close(back.final(), trained.final(), rtol=0, atol=1e-20)
    assert "8 dropped" in back.last.err


@pytest.mark.parametrize("setting", ["tokenizer.grow=false", "model.freeze=[ctc]"])
def test_a_vocabulary_can_be_held_fixed(tmp_path, trained, train_set, setting):
    run = PlainRun(
        tmp_path / "run", respelt(tmp_path, train_set, {"a": "é"}), f"init_from.path={trained.folder}", setting
    )
    run.attempt().refused("'é'", "unusable")
    run.attempt("tokenizer=bpe").refused("another tokenizer")


@pytest.mark.parametrize("lora", [0, 2])
def test_a_pretrained_head_grows_and_still_exports(tmp_path, new_run, hub, train_set, valid_set, lora):
    settings = ("model.new_head=false", f"model.lora.rank={lora}", *UNTRAINED)
    first = new_run(tmp_path / "first", "wav2vec2", *settings, data=respelt(tmp_path, train_set, {"a": "é"})).train()
    assert ("Not --format hf --adapter" in first.last.err) == bool(lora)
    data = respelt(tmp_path, train_set, {"a": "ö"})
    run = first.again(tmp_path / "second", f"init_from.path={first.folder}", f"data.train={data}").train()
    assert heard(run.folder, valid_set) == heard(hub / "wav2vec2", valid_set)
    command("export", run.folder, tmp_path / "out", "--format", "hf").succeeded()
    assert transformers.AutoModelForCTC.from_pretrained(tmp_path / "out").lm_head.out_features == 11
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").decode([9, 4, 10]) == "é ö"


@pytest.fixture(scope="module")
def with_bytes(once, train_set):
    return once("vocabulary-bytes", lambda folder: train_with_bytes(folder, train_set))


def train_with_bytes(folder, train_set):
    """A run and its data. Its tokenizer has no piece for `é`, and spells it as two bytes."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["b c d"]),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=263,
        byte_fallback=True,
        minloglevel=2,
    )
    data = respelt(folder, train_set, {"a": "é"})
    settings = (f"tokenizer.path={folder}/pieces.model", "model.family=conformer", "optim.lr=0.01")
    return PlainRun(folder / "run", data, *settings, "train.max_steps=160").train(), data


def test_timed_words_are_decoded(with_bytes):
    rows = [json.loads(line) for line in heard(with_bytes[0].folder, with_bytes[1], "--json").splitlines()]
    assert any("é" in row["text"] for row in rows)
    assert [[each["word"] for each in row["words"]] for row in rows] == [row["text"].split() for row in rows]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_onnx_export_decodes_bytes(tmp_path, with_bytes):
    run, data = with_bytes
    command("export", run.folder, tmp_path / "out", "--format", "onnx").succeeded()
    graph = (tmp_path / "out/model.onnx").read_bytes()
    assert not [path for path in (CHECKOUT, sys.prefix) if str(path).encode() in graph]
    files = [row["audio"] for row in read_rows(data)]
    assert finish(program(sys.executable, tmp_path / "out/transcribe.py", *files)).succeeded().out == heard(
        run.folder, data
    )


def test_the_same_tokenizer_setting_keeps_one_that_fell_short_of_its_size(tmp_path, train_set, valid_set):
    first = Run(tmp_path / "first", train_set, "tokenizer=bpe", *UNTRAINED).train()
    second = first.again(tmp_path / "second", f"init_from.path={first.folder}", f"data.train={valid_set}").train()
    assert load_tokenizer(second.folder / "final").pieces() == load_tokenizer(first.folder / "final").pieces()


def test_a_start_of_another_shape_names_the_settings_that_make_it_fit(tmp_path, trained, train_set):
    run = PlainRun(tmp_path, train_set, f"init_from.path={trained.folder}", "model.width=48", "model.kernel=7")
    settings = re.search(r"\(it has (.*?)\)", run.attempt().refused("model.width=32").err)[1]
    run.train(*settings.split(), *UNTRAINED)
