"""False alarms, power and coverage on sets of any shape, in a simulation whose errors come in bursts."""

import numpy as np
import pytest

from asr_train.scoring.error_rates import Pair, count_all, interval, paired_p_value
from asr_train.scoring.hotwords import score_hotwords
from asr_train.scoring.results import compare, score, segments_of
from asr_train.text.normalise import NAMED
from tests.support.marks import exhaustive_but

TRIALS = 300
BURST = 3  # words, on average


def is_wrong(draw, length, share):
    """A Markov chain that is wrong at that share of the words."""
    starts = share / (1 - share) / BURST
    wrong = [draw.random() < share]
    for chance in draw.random(length - 1):
        wrong.append(chance < (1 - 1 / BURST if wrong[-1] else starts))
    return np.array(wrong)


def systems(draw, lengths, shares):
    """Each system's pairs. Beside errors of their own, all of them get the same twentieth of the words wrong."""
    found = [[] for _ in shares]
    for length in lengths:
        words = np.array([f"w{number}" for number in draw.integers(0, 500, length)])
        hard = is_wrong(draw, length, 0.05)
        for pairs, share in zip(found, shares, strict=True):
            heard = np.where(hard | is_wrong(draw, length, share), draw.choice(["x", ""], length), words)
            pairs.append(Pair("", " ".join(words), " ".join(filter(None, heard))))
    return found


def simulate(lengths, shares, trials=TRIALS):
    """The shares of trials with p < 0.05, with the true WER in its interval, and with the true difference in its."""
    draw = np.random.default_rng(0)
    first_rate, second_rate = (100 * (1 - 0.95 * (1 - share)) for share in shares)
    outcomes = []
    for _ in range(trials):
        both = systems(draw, lengths, shares)
        counts = [count_all(pairs) for pairs in both]
        low, high = interval(*segments_of(both[:1], counts[:1], "wer").T)
        first, second, words = segments_of(both, counts, "wer").T
        least, most = interval(second - first, words, -np.inf)
        is_significant = paired_p_value(second - first) < 0.05
        outcomes.append((is_significant, low <= first_rate <= high, least <= second_rate - first_rate <= most))
    return np.mean(outcomes, 0)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", exhaustive_but([[600], [300, 200, 100], [500] + [10] * 10, [50] * 12], [600]))
def test_equal_systems_are_seldom_called_different_and_intervals_cover(lengths):
    false_alarms, *coverage = simulate(lengths, (0.15, 0.15))
    assert false_alarms <= 0.07
    assert all(0.91 <= each <= 0.98 for each in coverage), coverage


def test_a_real_difference_shows_in_one_recording():
    assert simulate([1500], (0.1, 0.25), trials=40)[0] >= 0.9


def recording(wrong, length=300):
    words = [f"w{number}" for number in range(length)]
    return [Pair("", " ".join(words), " ".join(word for number, word in enumerate(words) if number not in wrong))]


def test_one_lost_stretch_is_one_event_but_a_blank_system_is_not():
    assert compare(recording(()), recording(range(100, 180)))["wer"]["p_value"] == 1
    assert compare(recording(range(0, 300, 9)), recording(range(300)))["wer"]["p_value"] < 0.001


def test_a_recording_without_spaces_and_its_hotwords_have_intervals():
    said = "".join(chr(0x4E00 + number) for number in range(300))
    pairs = [Pair("", said, said[:40] + said[41:150] + "啊" + said[150:220] + said[222:])]
    result = score(pairs, "none")
    low, high = result["plain_cer_interval"]
    assert low < result["plain_cer"] < high
    assert result["wer_interval"] is None
    assert score_hotwords(pairs, [said[5:7]], NAMED["none"])["other_error_rate_interval"]


def test_speakers_count_once_unless_there_are_few():
    first = [Pair("", "a b c", "a b c")] * 120
    second = [Pair("", "a b c", "a b")] * 10 + first[10:]
    assert compare(first, second)["wer"]["p_value"] < 0.01
    assert compare(first, second, [place // 10 for place in range(120)])["wer"]["p_value"] == 1
    assert compare(first, second, [place // 60 for place in range(120)]) == compare(first, second, [None] * 120)


def test_systems_are_compared_on_what_both_have():
    first = [Pair("", "a b", "a"), Pair("", "c d", None), Pair("", "e f", "")]
    second = [Pair("", "a b", "a b"), Pair("", "c d", ""), Pair("", "e f", None)]
    assert compare(first, second, ["ann", "bob", "eve"])["wer"]["difference"] == -50
    assert compare(first[1:], second[1:])["plain_cer"] == {"difference": None, "interval": None, "p_value": 1}
