"""Paths, IDs and transcripts come back as they went in."""

import json
import random

import pytest

from asr_train.config.job import Command, training_job
from asr_train.config.stored import as_yaml
from asr_train.core.errors import UserError
from asr_train.data.formats.transcripts import read_transcripts
from asr_train.storage.id_lines import id_line
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import command, compose_config

LIKE_VALUES = ["2027_01_15", "007", "1e3", "1.10", "+1", "-0", "true", "False", "nan", "inf", "no", "1.", "2027"]


@pytest.mark.parametrize("text", [*LIKE_VALUES, "int(1)", "[a]", "{a}", " a ", "a,b", "it's", "1:30", "é=1", "a\nb"])
def test_a_path_stays_as_typed(tmp_path, text):
    config = compose_config(
        [f"output_dir={text}", "model=whisper", f"model.pretrained={text}", f"init_from.path={text}"]
    )
    (tmp_path / "config.yaml").write_text(as_yaml(config))
    again = training_job(Command(from_config=str(tmp_path / "config.yaml"))).config
    for each in (config, again):
        assert (each.output_dir, each.model.pretrained, each.init_from.path) == (text, text, text)


def test_lists_and_mappings_keep_their_text_and_their_numbers():
    listed = f"data.train=[{','.join(LIKE_VALUES)}, {{path: 0_1, weight: 1_0, name: 02}}]"
    config = compose_config([listed, "data.valid=1_0", "seed=1_0", "output_dir=exp/${seed}", "init_from.path=null"])
    assert config.data.train[:-1] == LIKE_VALUES
    last = config.data.train[-1]
    assert (last.path, last.weight, last.name, config.data.valid) == ("0_1", 10, "02", "1_0")
    assert (config.output_dir, config.init_from.path) == ("exp/10", None)
    assert compose_config(["objective=distill", "objective.teacher=1.50"]).objective.teacher == "1.50"


def test_a_file_that_would_respell_a_path_is_refused(tmp_path):
    (file := tmp_path / "exp/mine.yaml").parent.mkdir()
    file.write_text("# @package _global_\nseed: 1_000\noutput_dir: 2027\n")
    assert compose_config(["+exp=mine"], str(tmp_path)).output_dir == "2027"
    file.write_text("# @package _global_\ndata:\n  train: [a, 2027_01_15]\n")
    with pytest.raises(UserError, match=r"data\.train: 2027_01_15"):
        compose_config(["+exp=mine"], str(tmp_path))
    with pytest.raises(UserError, match="Put it in quotes"):
        training_job(Command(from_config=str(file)))


def test_any_id_and_text_are_read_back(tmp_path):
    draw = random.Random(0)
    pieces = [
        *'a \t\n\r"\\{[,;|=#\x85\u2028\ufeff\udcff\0',
        '"a\\tb"',
        "id",
        "text",
        "path",
        ".json",
        ".tar",
        "007",
        "数",
    ]
    words = ["id", "text,", "id,text", "path,sentence", "x.tar", '"', "NA", "{", "a\tb", "\n"]
    for _ in range(500):
        keys = dict.fromkeys("".join(draw.choices(pieces, k=draw.randint(1, 3))) for _ in range(draw.randint(1, 3)))
        texts = {key: " ".join(draw.choices(words, k=draw.randint(0, 3))) for key in keys}
        texts = {
            key: "a" if text.strip() == "id" and key.isalpha() else text for key, text in texts.items()
        }  # a header
        (tmp_path / "hyp").write_text("".join(id_line(*each) for each in texts.items()), encoding="utf-8")
        found = {key: each.text.split() for key, each in read_transcripts([str(tmp_path / "hyp")])[0].by_id.items()}
        assert found == {key: text.split() for key, text in texts.items()}


def test_odd_ids_pass_through_the_commands(tmp_path, trained, valid_set):
    keys = ["a\tb", "c\nd", '"e"', "{f", "007", '"g\\n"', "=1+1"]
    rows = [
        row | {"id": key, "audio": str(valid_set.parent / row["audio"])}
        for key, row in zip(keys, read_rows(valid_set), strict=True)
    ]
    data = write_rows(tmp_path / "odd.jsonl", rows)
    command("pack", data, tmp_path / "shards").succeeded()
    (tmp_path / "listed.jsonl").write_text(command("list", tmp_path / "shards").succeeded().out)
    expected = command(
        "evaluate", trained.folder, tmp_path / "listed.jsonl", "--json", "--hypotheses", tmp_path / "hyp"
    )
    assert command("transcribe", trained.folder, data).out == (tmp_path / "hyp").read_text()
    scored = json.loads(
        command("score", data, tmp_path / "hyp", "--json", "--alignments", tmp_path / "ali").succeeded().out
    )
    assert (scored["cer"], scored["missing"], scored["extra_ids"]) == (json.loads(expected.out)["cer"], 0, [])
    assert len((tmp_path / "ali").read_text().splitlines()) == 4 * len(keys)
