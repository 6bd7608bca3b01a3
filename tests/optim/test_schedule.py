"""The learning rate of each step."""

import pytest

from asr_train.optim.schedule import ScheduleConfig


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("inverse_sqrt", [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5]),
        ("linear", [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 0.8535534, 0.5, 0.1464466]),
    ],
)
def test_schedules(name, expected):
    assert [ScheduleConfig(name, 2).factor(step, 5) for step in range(1, 6)] == pytest.approx(expected)


def test_the_default_warm_up_follows_the_runs_length():
    assert [ScheduleConfig().warmup(total) for total in (1, 10, 423, 5000, 100_000, 10**6)] == [
        0,
        2,
        105,
        200,
        2500,
        25_000,
    ]
    assert max(ScheduleConfig().factor(step, 10) for step in range(1, 11)) == 1
