"""Model cards, as the Hub's own library reads them, and what is said of exports before training."""

import re

import pytest
from huggingface_hub import ModelCard

from asr_train.models.store.card import scores_record, write_card
from asr_train.models.store.metadata import ModelMetadata
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import command


def test_a_card_has_base_data_settings_and_scores_and_nothing_private(tmp_path, new_run, hub, train_set, valid_set):
    rows = [row | {"audio": str(train_set.parent / row["audio"]), "language": "de"} for row in read_rows(train_set)]
    data = write_rows(tmp_path / "secret.jsonl", [row | {"text": f"hush {row['text']}"} for row in rows])
    corpora = f"data.train=[{data},{{path:{train_set},name:'<b>|x'}}]"
    settings = (
        corpora,
        f"data.valid={valid_set}",
        "train.max_steps=2",
        "model.lora.rank=2",
        f"data.cache_dir={tmp_path}/c",
    )
    run = new_run(tmp_path / "run", "whisper", *settings).train("train.validate_first=auto")
    command("export", run.folder, tmp_path / "hf", "--format", "hf").succeeded()
    command("export", run.folder, tmp_path / "peft", "--format", "hf", "--adapter").succeeded()
    for folder, library in (("run/final", "transformers"), ("hf", "transformers"), ("peft", "peft")):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert (card.data.library_name, card.data.language) == (library, ["de", "en"])
        assert card.data.pipeline_tag == "automatic-speech-recognition"
        scores = {each.metric_type: each.metric_value for each in card.data.eval_results}
        assert scores["wer"] == round(run.result()["final"]["wer"], 2)
        for words in (
            "| optim.lr | 0.001 |",
            "| Corpus 1 | ",
            r"| \<b\>\|x | 24 |",
            "Before training",
            "a local folder",
        ):
            assert words in card.text
        for private in (tmp_path.parent, hub, "secret", "hush", "train0", "noise", "beam", "Try", "It takes"):
            assert str(private) not in card.content
    for file in (tmp_path / "hf").glob("*.json"):
        assert str(tmp_path.parent) not in file.read_text()


def test_an_average_and_a_checkpoint_claim_no_scores(tmp_path, trained):
    command("average", trained.folder, tmp_path / "out", "--last", 2).succeeded()
    for folder in (tmp_path / "out", trained.checkpoint() / "model"):
        card = ModelCard.load(folder / "README.md")
        assert not card.data.eval_results
        assert "starting from random weights" in card.text


def test_a_base_model_from_the_hub_is_named(tmp_path):
    write_card(tmp_path, ModelMetadata({}, sources={"llm": "org/model", "encoder": "/home/me/encoder"}))
    assert ModelCard.load(tmp_path / "README.md").data.base_model == ["org/model"]


@pytest.mark.parametrize(
    ("family", "options"), [("experts", "onnx"), ("experts", "hf"), ("speech_llm", "onnx"), ("wav2vec2", "hf")]
)
def test_what_an_export_refuses_is_said_before_the_first_step(tmp_path, new_run, train_set, family, options):
    rows = [row | {"audio": str(train_set.parent / row["audio"])} for row in read_rows(train_set)]
    data = write_rows(tmp_path / "data.jsonl", [row | {"text": row["text"].replace("a", "|")} for row in rows])
    run = new_run(tmp_path / "run", family, "train.max_steps=1", data=data).train()
    refusal = command("export", run.folder, tmp_path / "out", "--format", options).refused("cannot export").err
    cause = refusal.partition("this model: ")[2].partition(".")[0]
    assert re.search(f"Not --format {options}[^:]*: {re.escape(cause)}", run.last.err.partition("step 1/1")[0])


def test_an_export_claims_the_scores_only_of_the_search_that_it_has(tmp_path, new_run, valid_set):
    settings = (f"data.valid={valid_set}", "train.max_steps=1", "decoding.method=ctc_beam")
    run = new_run(tmp_path / "run", "wav2vec2", *settings).train()
    assert "--format sherpa --method ctc_greedy" in run.last.err
    command("export", run.folder, tmp_path / "same", "--format", "hf").succeeded()
    command("export", run.folder, tmp_path / "other", "--format", "hf", "--method", "greedy").succeeded()
    same, other = (ModelCard.load(tmp_path / folder / "README.md") for folder in ("same", "other"))
    assert same.data.eval_results
    assert "`ctc_beam`" in same.text
    assert not other.data.eval_results


ROW = {"wer": 5.0, "cer": 1.0, "mer": 5.0, "utterances": 3, "words": 20}
RESULT = {"final": ROW | {f"plain_{rate}": ROW[rate] for rate in ("wer", "cer", "mer")}}
GREEDY = {"method": "greedy", "lm": False, "hotwords": [], "chunk_ms": None}


@pytest.mark.parametrize(
    ("result", "steps", "words", "is_scored"),
    [
        ({}, [0], "Nothing that was trained beat the starting model", True),
        ({"start_share": 0.25}, [0, 7], "at step 7. They are mixed with 25% of the starting model's", True),
        ({"held_out": False}, [7], "have not been scored", False),
    ],
)
def test_a_card_says_what_the_run_handed_over(tmp_path, result, steps, words, is_scored):
    training = {"loads_weights": True} | scores_record(RESULT | result, GREEDY)
    write_card(tmp_path, ModelMetadata({}, averaged_steps=steps, training=training))
    card = ModelCard.load(tmp_path / "README.md")
    assert words in card.text
    assert bool(card.data.eval_results) == is_scored
