"""The choice of final/, and the verdict on it, against what `evaluate` and `score` find."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from asr_train.checkpoint.averaging import WeightedSum, WeightSource
from asr_train.checkpoint.config import CheckpointConfig
from asr_train.cli.main import train_main
from asr_train.data.corpus import Corpus
from asr_train.scoring.error_rates import Pair, totals
from asr_train.scoring.verdict import Scored
from asr_train.training.selection import Candidate, _against_the_start, _keeps_the_gain
from asr_train.training.validation import ScoredSet, Validation, ValidationHistory
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, Run, assert_identical, command, counts, tensors


def evaluated(model, data, *options):
    return json.loads(command("evaluate", model, data, "--json", *options).succeeded().out)


@pytest.fixture(scope="module")
def learning(once, train_set, valid_set):
    """It ends soon after its output has stopped being blank, so its earlier checkpoints spoil an average."""
    settings = (f"data.valid={valid_set}", "model.family=conformer", "optim.lr=0.01", "train.validate_interval=20")
    return once("learning", lambda folder: PlainRun(folder, train_set, *settings, "train.max_steps=100").train())


def test_an_average_that_is_worse_is_not_handed_over(tmp_path, learning, valid_set):
    result = learning.result()
    command("average", learning.folder, tmp_path / "average").succeeded()
    models = {"average": tmp_path / "average", "last": learning.checkpoint()}
    found = {name: counts(evaluated(model, valid_set)) for name, model in models.items()}
    assert found == {name: counts(result["candidates"][name]) for name in models}
    assert result["final"]["cer"] <= found["last"]["cer"] < found["average"]["cer"]
    assert counts(evaluated(learning.folder, valid_set)) == counts(result["final"])
    assert learning.rows("valid")[0].keys() <= result["final"].keys()
    (step,) = result["chosen"]
    torch.testing.assert_close(learning.final(), learning.weights(step), rtol=0, atol=0)
    assert "start" not in result


@pytest.mark.parametrize(("setting", "chosen"), [("average", [20, 40, 60, 80, 100]), ("last", [100])])
def test_the_choice_can_be_fixed(tmp_path, learning, setting, chosen):
    run = learning.again(shutil.copytree(learning.folder, tmp_path / "run")).train(f"checkpoint.final={setting}")
    assert (
        run.result()["chosen"] == json.loads((run.folder / "final/model.json").read_text())["averaged_steps"] == chosen
    )


@pytest.fixture(scope="module")
def improved(tmp_path_factory, learning, train_set, valid_set):
    """Its validation text has capitals and punctuation, and there is a second set."""
    folder = tmp_path_factory.mktemp("improved")
    data = tone_corpus(folder, 24, seed=7, name="main")
    write_rows(data, [row | {"text": row["text"].capitalize() + "."} for row in read_rows(data)])
    settings = (
        f"data.valid=[{valid_set},{data}]",
        "checkpoint.valid_set=main",
        "optim.lr=0.01",
        "train.validate_first=auto",
    )
    start = f"init_from.path={learning.checkpoint(40)}"
    return PlainRun(
        folder / "run", train_set, start, *settings, "train.max_steps=90", "train.validate_interval=30"
    ).train()


def test_evaluate_and_score_confirm_the_verdict(tmp_path, improved, learning, valid_set):
    result, data = improved.result(), improved.folder.parent / "main.jsonl"
    for when, model in (("start", learning.checkpoint(40)), ("final", improved.folder)):
        found = evaluated(model, data, "--trust-code", "--hypotheses", tmp_path / when)
        shared = [key for key in found if "er" in key and key in result[when]]
        assert {key: found[key] for key in shared} == {key: result[when][key] for key in shared}
        assert counts(evaluated(model, valid_set, "--trust-code")) == counts(result["other_sets"]["valid"][when])
    by_clips = tmp_path / "said"  # as the verdict goes, so without the speakers
    by_clips.write_text("".join(f"{row['id']}\t{row['text']}\n" for row in read_rows(data)))
    scored = json.loads(command("score", by_clips, tmp_path / "start", tmp_path / "final", "--json").out)
    assert scored["comparison"] == result["comparison"]
    assert (result["verdict"], result["start"]["step"]) == ("better", 0)
    assert result["summary"] in improved.last.err
    assert f"{result['start']['plain_wer']:.2f}" in improved.last.err.partition("Finished at")[2]


def train_and_stop_in_the_choice(arguments):
    import signal

    from asr_train.training import selection

    load = selection._load
    selection._load = lambda *given: (load(*given), signal.raise_signal(signal.SIGTERM))
    train_main(arguments)


def test_interruptions_change_neither_the_choice_nor_the_verdict(tmp_path, improved):
    run = improved.again(tmp_path).train(fault="SIGTERM:valid").train(fault="SIGTERM:45")
    run.train(entry=train_and_stop_in_the_choice)
    assert run.result() == {"state": "stopped", "step": 90, "cause": "SIGTERM"}
    assert_identical(run.train("train.max_minutes=1e-9"), improved)  # or it would never finish
    assert run.result() == improved.result()
    assert (run.folder / "final/README.md").read_text() == (improved.folder / "final/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["fsdp=full", "fsdp=keep_params shard_inference=true", "deepspeed=zero2", "deepspeed=zero3"]
)
def test_every_engine_scores_the_very_average_that_it_hands_over(tmp_path, learning, valid_set, engine):
    run = learning.again(shutil.copytree(learning.folder, tmp_path / "run"), "checkpoint.final=average")
    result = run.train("train.max_steps=102", *engine.split(), processes=2).result()
    assert counts(evaluated(run.folder, valid_set)) == counts(result["final"]) != counts(result["candidates"]["last"])
    alone = run.train("fsdp=none", "deepspeed=none", "shard_inference=auto", "checkpoint.final=last").result()
    assert alone["candidates"]["average"]["loss"] == pytest.approx(result["final"]["loss"], rel=1e-5)


def test_a_resumed_run_hands_over_a_mix_with_its_start(tmp_path, learning, train_set, valid_set):
    start = shutil.copytree(learning.checkpoint(60) / "model", tmp_path / "start")
    settings = (f"init_from.path={start}", f"data.valid={valid_set}", "train.validate_first=auto", "optim.lr=0.01")
    run = PlainRun(tmp_path / "run", train_set, "model.family=conformer", *settings, "checkpoint.avg_nbest_model=1")
    run.train("train.max_steps=30", "train.validate_interval=30", "train.max_minutes=1e-9")
    run.attempt(f"init_from.path={learning.checkpoint(80)}").refused("not the ones that the run began with")
    result = run.train(f"init_from.path={start}", "checkpoint.start_share=0.25").result()
    assert (result["chosen_as"], result["chosen"]) == ("mix_25", [0, 30])
    share = result["start_share"]
    last = run.weights(30)
    expected = {name: share * weight + (1 - share) * last[name] for name, weight in tensors(start).items()}
    torch.testing.assert_close(run.final(), expected)
    assert counts(evaluated(run.folder, valid_set)) == counts(result["final"])
    assert result["final"]["loss"] != result["candidates"]["last"]["loss"]
    assert f"mixed with {share:.0%} of the start" in run.last.err


@pytest.mark.parametrize(
    ("trained", "mix", "expected"),
    [
        ((20, 1.0), (22, 3.0), True),
        ((20, 1.0), (25, 1.0), False),  # it keeps three quarters, and is clearly worse
        ((36, 1.0), (37, 1.0), True),  # it keeps as much, and the rest may be chance
        ((38, 1.0), (39, 1.0), False),
        ((40, 1.0), (40, 1.1), True),  # the gain is in the loss alone
        ((40, 1.0), (40, 1.5), False),
        ((50, 1.0), (39, 3.0), True),  # there is no gain to keep
    ],
)
def test_a_mix_must_keep_most_of_the_gain(trained, mix, expected):
    def scored(rate, loss):
        pairs = [Pair(str(place), "a", "b" if place < 2 * rate else "a") for place in range(200)]
        return Scored({"main_rate": "wer", "wer": rate, "loss": loss}, pairs)

    assert _keeps_the_gain(scored(*mix), scored(*trained), scored(40, 2.0), "auto") is expected


@pytest.mark.parametrize(
    ("letters", "more"), [("бцда", ""), ("bcda", "model.freeze=[encoder] precision=bf16 frozen_dtype=bf16")]
)
def test_the_start_is_handed_over_whole_also_after_more_training(
    tmp_path, trained, train_set, valid_set, letters, more
):
    """The first run's vocabulary grows, and the checkpoints of the second have another dtype than its start."""
    rows = [row | {"audio": str(train_set.parent / row["audio"])} for row in read_rows(train_set)]
    wrong = str.maketrans("abcd", letters)
    data = write_rows(tmp_path / "wrong.jsonl", [row | {"text": row["text"].translate(wrong)} for row in rows])
    settings = (f"init_from.path={trained.folder}", f"data.valid={valid_set}", "train.validate_first=true")
    run = PlainRun(tmp_path / "run", data, *settings, "optim.lr=0.1", *more.split())
    for steps in (3, 5):
        result = run.train(f"train.max_steps={steps}").result()
        assert (result["chosen_as"], result["chosen"]) == ("start", [0])
        assert counts(result["final"]) == counts(result["start"])
        assert counts(evaluated(run.folder, valid_set, "--trust-code")) == counts(result["start"])


@pytest.mark.parametrize(
    ("errors", "chosen"),
    [
        ({"average": 11, "best": 9, 0.3: 12, 0.15: 12}, "best"),  # although the average ranks first
        ({"average": 11, "best": 11, 0.3: 12}, "start"),
        ({"average": 11, "best": 11, 0.3: 9}, "mix_30"),
        ({"average": 2, "best": 2, 0.3: 6, 0.15: 3}, "mix_15"),
        ({"average": 2, "best": 2, 0.3: 6, 0.15: 5}, "average"),
    ],
)
def test_the_start_is_chosen_only_if_nothing_beats_it(errors, chosen):
    """The start makes 10 errors in 100 words. `errors` has those of the candidates, and of the mixes by their share."""

    def candidate(weights, count, loss=1.0):
        pairs = [Pair(str(place), "a", "b" if place < count else "a") for place in range(100)]
        scored = ScoredSet("", {"main_rate": "wer", "loss": loss, **totals(pairs)}, pairs, {}, Corpus("", None, None))
        return Candidate(weights, Validation([scored], scored))

    def judge(weights):
        return candidate(weights, (errors | {1: 10})[round(weights.start_share, 2)])

    start = WeightedSum.of_the_start({})
    history = ValidationHistory({})
    history.note_start(judge(start).validation)
    judge.trainer = SimpleNamespace(history=history, saving=CheckpointConfig())
    judge.choices = 1
    trained = WeightedSum([WeightSource(1, dict), WeightSource(2, dict)])
    candidates = {"average": candidate(trained, errors["average"], loss=0.5)}
    candidates |= dict.fromkeys(("best", "last"), candidate(trained, errors["best"]))
    choice = _against_the_start(judge, start, candidates)
    assert choice.name == chosen
    assert len([name for name in choice.candidates if name.startswith("mix")]) == len(errors) - 2


def test_a_mix_scales_the_product_of_an_adapters_factors():
    first, second = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    start = {"q.lora_A.weight": torch.ones(3, 3), "q.lora_B.weight": torch.zeros(3, 3), "bias": torch.ones(3)}
    trained = {"q.lora_A.weight": first, "q.lora_B.weight": second, "bias": torch.zeros(3)}
    mix = WeightedSum([WeightSource(4, lambda: trained)]).mixed_with(WeightedSum.of_the_start(start), 0.25)
    torch.testing.assert_close(mix.value("q.lora_B.weight") @ mix.value("q.lora_A.weight"), 0.75 * second @ first)
    torch.testing.assert_close(mix.value("bias"), torch.full((3,), 0.25))


def test_dropping_optimizer_states_changes_no_result(tmp_path, learning, valid_set):
    run = learning.again(tmp_path, "checkpoint.keep_optimizer_states=2").train("train.max_steps=60").train()
    assert_identical(run, learning)
    assert [path.parent for path in sorted(tmp_path.glob("checkpoints/*/optimizer"))] == list(
        map(run.checkpoint, (80, 100))
    )
    command("evaluate", run.checkpoint(20), valid_set).succeeded()
    run.attempt(f"resume={run.checkpoint(20)}").refused("keep_optimizer_states", "init_from.path")
    run.train("train.max_steps=120")
    assert [path.name for path in sorted(tmp_path.glob("checkpoints/*"))] == [
        run.checkpoint(n).name for n in run.steps()
    ]


def test_an_unfinished_run_says_which_checkpoint_is_used(tmp_path, learning, valid_set):
    run = shutil.copytree(learning.folder, tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    for name in ("transcribe", "evaluate"):
        said = command(name, run, valid_set).succeeded().err
        assert said.count(f"best checkpoint is used: {run}/checkpoints/step-{learning.result()['chosen'][0]:09d}") == 1


def test_evaluate_confirms_the_result_on_the_utterances_that_were_held_out(tmp_path, train_set):
    run = Run(tmp_path / "run", train_set, "data.valid_share=0.3", "train.max_steps=4").train()
    scored = json.loads(
        command("evaluate", run.folder, run.folder / "measured/valid-1.jsonl", "--json").succeeded().out
    )
    final = json.loads((run.folder / "result.json").read_text())["final"]
    assert 0 < final["utterances"] < 24
    assert [scored[key] for key in ("utterances", "words", "cer")] == [
        final[key] for key in ("utterances", "words", "cer")
    ]
