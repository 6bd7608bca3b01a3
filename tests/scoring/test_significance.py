"""False alarms, power and coverage on sets of any shape, in a simulation whose errors come in bursts."""

import numpy as np
import pytest

from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.scoring.results import score
from asr_train.scoring.tally import Tally
from asr_train.scoring.uncertainty import Difference, allowing_for_their_number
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


def compare(first, second):
    return results.compare(Tally.of(first), Tally.of(second))


def judged(first, second, first_rate, second_rate):
    """Whether p < 0.05, and whether the intervals hold the true WER and the true difference."""
    low, high = Tally.of(first).scores()["wer_interval"]
    test = Tally.of(second).minus(Tally.of(first), "wer")
    least, most = test.interval
    return test.p_value < 0.05, low <= first_rate <= high, least <= second_rate - first_rate <= most


def most_coverage(sources):
    """Three sources tell so little of their spread that the intervals err on the wide side."""
    return 0.995 if len(sources) == 3 else 0.98


def simulate_speakers(clips_of_speakers, trials=TRIALS, judge=judged):
    """As `simulate`, for two equal systems and speakers whose rates vary by 60% about 20%.

    Each system also has its own luck with each speaker, of 25%.
    """
    draw = np.random.default_rng(0)
    outcomes = []
    for _ in range(trials):
        both = ([], [])
        for speaker, clips in enumerate(clips_of_speakers):
            skill = draw.beta(2, 8)
            shares = [min(skill * draw.gamma(16, 1 / 16), 1) for _ in both]
            for length in draw.integers(4, 13, clips).tolist():
                for pairs, share in zip(both, shares, strict=True):
                    wrong = draw.binomial(length, share)
                    pairs.append(Pair("", "a " * length, "x " * wrong + "a " * (length - wrong), f"s{speaker}"))
        outcomes.append(judge(*both, 20, 20))
    return np.mean(outcomes, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "speakers",
    exhaustive_but([[40] * 3, [20] * 4, [10] * 6, [5] * 20, [3] * 60, [40, 20, 10, 10] + [2] * 10], [5] * 20),
)
def test_intervals_cover_although_speakers_differ(speakers):
    false_alarms, *coverage = simulate_speakers(speakers, 500)
    assert false_alarms <= 0.07
    assert all(0.92 <= each <= most_coverage(speakers) for each in coverage), coverage


def simulate(lengths, shares, trials=TRIALS):
    """The shares of trials with p < 0.05, with the true WER in its interval, and with the true difference in its."""
    draw = np.random.default_rng(0)
    first_rate, second_rate = (100 * (1 - 0.95 * (1 - share)) for share in shares)
    outcomes = []
    for _ in range(trials):
        outcomes.append(judged(*systems(draw, lengths, shares), first_rate, second_rate))
    return np.mean(outcomes, 0)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", exhaustive_but([[600], [300, 200, 100], [500] + [10] * 10, [50] * 12], [600]))
def test_equal_systems_are_seldom_called_different_and_intervals_cover(lengths):
    false_alarms, *coverage = simulate(lengths, (0.15, 0.15))
    assert false_alarms <= 0.07
    assert all(0.91 <= each <= most_coverage(lengths) for each in coverage), coverage


def test_a_real_difference_shows_in_one_recording():
    assert simulate([1500], (0.1, 0.25), trials=40)[0] >= 0.9


def recording(wrong, length=300):
    words = [f"w{number}" for number in range(length)]
    return [Pair("", " ".join(words), " ".join(word for number, word in enumerate(words) if number not in wrong))]


def test_one_lost_stretch_is_one_event_but_a_blank_system_is_not():
    assert compare(recording(()), recording(range(100, 180)))["wer"]["p_value"] > 0.9
    assert compare(recording(range(0, 300, 9)), recording(range(300)))["wer"]["p_value"] < 0.001


def test_a_recording_without_spaces_and_its_hotwords_have_intervals():
    said = "".join(chr(0x4E00 + number) for number in range(300))
    pairs = [Pair("", said, said[:40] + said[41:150] + "啊" + said[150:220] + said[222:])]
    result = score(pairs, "none")
    low, high = result["plain_cer_interval"]
    assert low < result["plain_cer"] < high
    assert result["wer_interval"] is None
    assert score_hotwords(pairs, [said[5:7]], NAMED["none"])["other_error_rate_interval"]


@pytest.mark.parametrize("field", ["speaker", "recording"])
def test_speakers_and_recordings_count_once_unless_there_are_few(field):
    first = [Pair("", "a b c", "a b c")] * 120
    second = [Pair("", "a b c", "a b")] * 10 + first[10:]

    def in_groups_of(size):
        return [
            [each._replace(**{field: str(place // size)}) for place, each in enumerate(one)] for one in (first, second)
        ]

    assert compare(first, second)["wer"]["p_value"] < 0.01
    assert compare(*in_groups_of(10))["wer"]["p_value"] > 0.9
    assert compare(*in_groups_of(60)) == compare(first, second)
    assert score(in_groups_of(10)[1], "none")["resampled"] == {"unit": field, "count": 12, "generalises": True}
    assert f"With 2 {field}s, the intervals tell" in results.describe(score(in_groups_of(60)[1], "none"))


def test_the_interval_lacks_zero_just_where_the_p_value_is_small():
    draw = np.random.default_rng(0)
    significant = 0
    for segments in draw.integers(3, 400, 300):
        lengths = draw.integers(1, 30, segments)
        test = Difference.of(draw.poisson(1 + 3 / segments**0.5, segments) - draw.poisson(1, segments), lengths)
        assert (test.p_value < 0.05) == (not test.interval[0] <= 0 <= test.interval[1])
        significant += test.p_value < 0.05
    assert 60 < significant < 240


def test_one_wild_clip_does_not_hide_a_steady_gain():
    assert Difference.of(np.array([-300] + [-1] * 30), np.full(31, 10)).p_value < 0.001


def test_no_errors_are_no_certainty():
    perfect = [Pair("", "a b c d", "a b c d")] * 25
    assert score(perfect, "none")["wer_interval"] == [0, pytest.approx(3.69, abs=0.01)]


def test_the_speech_that_is_asked_for_settles_a_tie_four_times_in_five():
    draw = np.random.default_rng(0)

    def test_on(segments):
        return Difference.of(draw.poisson(1.9, segments) - draw.poisson(2, segments), np.full(segments, 10))

    ties = [test for test in map(test_on, [300] * 300) if test.difference == pytest.approx(-1, abs=0.1)]
    needed = round(300 * np.median([test.times_the_speech for test in ties]))
    assert 0.7 < np.mean([test_on(needed).p_value < 0.05 for _ in range(200)]) < 0.9


def test_holms_rule():
    assert allowing_for_their_number([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_systems_are_compared_on_what_both_have():
    first = [Pair("", "a b", "a"), Pair("", "c d", None), Pair("", "e f", "")]
    second = [Pair("", "a b", "a b"), Pair("", "c d", ""), Pair("", "e f", None)]
    assert compare(first, second)["wer"]["difference"] == -50
    assert compare(first[1:], second[1:])["plain_cer"] == Difference(None, None, 1)._asdict()
