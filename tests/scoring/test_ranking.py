"""The default ranking of checkpoints, and the verdict on a run."""

import math

import pytest

from asr_train.scoring.error_rates import Pair, totals
from asr_train.scoring.verdict import examples, judge, ranking_score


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
        ("open a door", SAID, 20, "better", "helped: plain WER and plain CER fell"),
        (SAID, "open a door", 20, "worse", "Keep the starting model"),
        ("open a door", SAID, 3, "too_few_words", "15 words in 3 utterance"),
        (SAID, "open a door", 3, "too_few_words", "makes more errors than at the start, but"),
        (SAID, SAID, 300, "no_gain", "no gain"),
        ("open the old door now", SAID, 300, "no_gain", "with case and punctuation did fall"),
        ("", "op en th e ol d dor no w", 20, "mixed", "CER fell, but plain WER rose"),
    ],
)
def test_verdicts(before, after, copies, verdict, words):
    found = judge(*([Pair("", SAID, heard)] * copies for heard in (before, after)))
    assert found["verdict"] == verdict
    assert words in found["summary"] + found["advice"]


def test_the_examples_do_not_flatter():
    before, after = (
        [Pair(str(place), "aaaa", "a" * length) for place, length in enumerate(lengths)]
        for lengths in ((3, 4, 0, 2, 1, 2), (4, 1, 4, 2, 3, 3))
    )
    assert [each["id"] for each in examples(before, after)] == ["2", "0", "1"]
    assert examples(before, before) == []
