"""The guard against loops and token limits, on decoders that follow a script."""

import math

import pytest
import torch

from asr_train.search.generation import Generation
from asr_train.search.guard import _whole_ones_first, guarded_search
from asr_train.search.hypothesis import Hypothesis, SearchOptions
from asr_train.search.loops import before_the_loop, loop_period

END = 0
FIRST_TIME = 500


def searched(script, classes=1000, limit=400, seconds=10, lead=30.0, beam=None):
    """The hypotheses of a decoder whose next token in the script leads all others by so much, and its steps."""
    steps = []

    def logits(hypotheses):
        scores = torch.zeros(hypotheses, classes)
        scores[:, END] = -5
        scores[:, [*script, END][min(len(steps), len(script))]] = lead
        return scores

    def advance(tokens, _parents):
        steps.append(tokens)
        return logits(len(tokens))

    generation = Generation(logits(1), advance, END, [limit])
    (found,) = guarded_search(generation, SearchOptions(beam), [seconds * 16000], lambda token: token < FIRST_TIME)
    return found, len(steps) + 1


def test_a_loop_is_told_from_a_repetition():
    assert loop_period([9, *[1, 2] * 8]) == loop_period([*range(20)] * 2) == loop_period([]) == 0
    assert (loop_period([9, *[1, 2] * 12]), loop_period([*range(20)] * 3)) == (2, 20)
    assert (before_the_loop([9, *[1, 2] * 12]), before_the_loop([9, 1, 1])) == (3, 3)


@pytest.mark.parametrize("beam", [None, 3])
def test_a_loop_is_stopped_early_and_its_phrase_is_kept_once(beam):
    found, steps = searched([9, *[1, 2] * 200], beam=beam)
    assert (found[0].tokens, found[0].has_failed) == ([9, 1, 2], True)
    assert steps < 60
    assert not any(loop_period(each.tokens) for each in found)


def test_timestamps_do_not_hide_a_loop():
    script = [token for time in range(FIRST_TIME, 600) for token in (time, 1, 2, 3)]
    (best,), _ = searched(script)
    assert (best.tokens, best.has_failed) == ([FIRST_TIME, 1, 2, 3], True)


def test_a_word_that_is_spelt_in_letters_may_be_said_eight_times():
    script = [1, 2, 3, 4, 5, 6] * 8
    (best,), _ = searched(script, classes=30)
    assert (best.tokens, best.has_failed) == (script, False)


def test_only_a_transcript_without_its_end_has_failed():
    script = list(range(1, 51))
    assert [searched(script, limit=limit)[0][0].has_failed for limit in (50, 51)] == [True, False]


def test_a_guess_is_stopped_at_half_of_the_limit_and_not_tried_again():
    (best,), steps = searched(list(range(1, 400)), seconds=4, lead=1.0)
    assert (steps, best.has_failed) == (108, False)


def test_cutting_a_loop_back_keeps_the_confidence():
    (best,), _ = searched([1] * 100, lead=math.log(998))
    assert math.exp(best.log_probability / (len(best.tokens) + 1)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("skipped", "is_kept"), [(30, True), (4, False)])
def test_a_beam_skips_no_sentence_and_invents_no_word(skipped, is_kept):
    """After its first token, the decoder is a little likelier to end than to get through all of the others."""
    table = torch.full((100, 100), -30.0)
    table[range(skipped + 1), range(1, skipped + 2)] = 0
    table[skipped + 1, END] = 0
    table[1, END] = 1
    generation = Generation(table[[0]], lambda tokens, _parents: table[tokens], END, [99])
    ((best, *_),) = guarded_search(generation, SearchOptions(3), [160_000], lambda _token: True)
    assert len(best.tokens) == 1 + skipped * is_kept


def test_saying_a_sentence_twice_earns_nothing():
    sentence = list(range(1, 21))
    ranked = [Hypothesis(sentence, -2.0), Hypothesis(2 * sentence, -3.0)]
    assert _whole_ones_first(ranked) == ranked
