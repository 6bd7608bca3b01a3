"""The default ranking of checkpoints, and the verdict on a run."""

import math

import numpy as np
import pytest

from asr_train.scoring.error_rates import Pair, totals
from asr_train.scoring.verdict import Scored, beats, examples, judge, ranking_score


def score(said, heard, loss, copies=1):
    return ranking_score(totals([Pair("", said, heard)] * copies) | {"loss": loss}, "auto")


@pytest.mark.parametrize(
    ("said", "better", "worse", "copies"),
    [
        ("open the door", ("op en th e dor", 2.9), ("", 2.8), 50),  # a WER above 100 against blank output
        ("open the door", ("", 2.8), ("", 3.0), 50),
        ("go", ("la la la", 2.0), ("", 3.0), 50),  # all wrong, but learning
        ("ฉันชอบมากที่สุด", ("ฉันชอบมากที่สุก", 1.1), ("ฉัน", 1.0), 50),  # one word, wrong in both
        ("Angst, ja.", ("angst ja", 0.5), ("Angst, da.", 0.5), 50),
        ("one two three four", ("one too tree for", 0.5), ("one too three for", 1.5), 1),  # one letter proves nothing
        ("one two three four", ("one too three for", 1.5), ("one too tree for", 0.5), 200),  # but 200 do
    ],
)
def test_the_default_ranking(said, better, worse, copies):
    assert score(said, *better, copies) < score(said, *worse, copies)


def test_a_loss_that_is_not_finite_is_not_ranked():
    assert [score("a", "a", loss) for loss in (math.nan, math.inf, None)] == [None, None, 0]


SAID = "Open the old door, now."


@pytest.mark.parametrize(
    ("before", "after", "copies", "verdict", "words"),
    [
        ("open a door", SAID, 20, "better", "helped: plain WER fell"),
        (SAID, "open a door", 20, "worse", "asr-train audit"),
        ("open a door", SAID, 3, "too_few_words", "15 words in 3 utterance"),
        (SAID, "open a door", 3, "too_few_words", "makes more errors than its start, but"),
        (SAID, SAID, 300, "no_gain", "no gain"),
        ("open the old door now", SAID, 300, "no_gain", "with case and punctuation did fall"),
        ("", "op en th e ol d dor no w", 20, "worse", "plain WER rose"),  # though the CER fell
        ("open the xxx door now", "open the olt door now", 300, "no_gain", "no gain"),  # here too
    ],
)
def test_verdicts(before, after, copies, verdict, words):
    found = judge(*([Pair("", SAID, heard)] * copies for heard in (before, after)), "plain_wer")
    assert found["verdict"] == verdict
    assert words in found["summary"] + found["advice"]


def test_the_best_of_many_equal_models_is_seldom_called_better():
    random = np.random.default_rng(0)

    def model():
        return [Pair("", "a b c d", "a b c d"[2 * wrong :]) for wrong in random.binomial(4, 0.3, 60)]

    called_better = {1: 0, 12: 0}
    for _ in range(30):
        start = model()
        best = max((model() for _ in range(12)), key=lambda pairs: sum(len(pair.hypothesis) for pair in pairs))
        for choices in called_better:
            called_better[choices] += judge(start, best, "plain_wer", choices)["verdict"] == "better"
    assert called_better[12] <= 2 < called_better[1]


def scored(heard, loss, copies=40):
    pairs = [Pair("", SAID, each) for each in heard] * copies
    return Scored(totals(pairs) | {"loss": loss, "main_rate": "plain_wer"}, pairs)


@pytest.mark.parametrize(
    ("model", "start", "expected"),
    [
        (scored([SAID], 3.0), scored(["open the door"], 0.1), True),
        (scored(["open the door"], 0.1), scored([SAID], 3.0), False),  # a loss does not outweigh errors
        (scored([SAID], 0.1), scored([SAID], 0.2), True),
        (scored([SAID], 0.2), scored([SAID], 0.2), False),
        (scored(["x " * 20], 2.0), scored([""], 3.0), True),  # both are all wrong
        (scored([SAID], math.nan), scored([SAID], 3.0), False),
        (scored([SAID] * 39 + ["Open the door, now."], 1, 1), scored(["open the old door now"], 1), True),
    ],
)
def test_what_beats_the_start(model, start, expected):
    assert beats(model, start, "auto") is expected


def test_the_examples_do_not_flatter():
    before, after = (
        [Pair(str(place), "aaaa", "a" * length) for place, length in enumerate(lengths)]
        for lengths in ((3, 4, 0, 2, 1, 2), (4, 1, 4, 2, 3, 3))
    )
    assert [each["id"] for each in examples(before, after)] == ["2", "0", "1"]
    assert examples(before, before) == []


@pytest.mark.parametrize(("before", "verdict"), [("Mr. Lee has 5 cats.", "no_gain"), ("Mr. Lee has 5 hats.", "better")])
def test_learning_to_spell_out_numbers_is_no_gain_in_words(before, verdict):
    said = "MISTER LEE HAS FIVE CATS"
    systems = ([Pair("", said, heard, language="en-GB")] * 300 for heard in (before, "Mister Lee has five cats."))
    assert judge(*systems, "plain_wer")["verdict"] == verdict
