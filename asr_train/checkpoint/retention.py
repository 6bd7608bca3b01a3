"""Which checkpoints are best and which are kept: pure functions of steps and scores."""

import math
from collections.abc import Collection, Mapping

Scores = Mapping[int, float | None]


def ranked(steps: Collection[int], scores: Scores) -> list[int]:
    """The steps that have a finite score, best first. Of equal scores the newer is better."""
    scored = [(score, -step) for step in steps if (score := scores.get(step)) is not None and math.isfinite(score)]
    return [-step for _, step in sorted(scored)]


def retained(steps: Collection[int], scores: Scores, keep: int) -> set[int]:
    """The `keep` best and the newest. If fewer than `keep` have a score, the newest unscored ones are kept too."""
    best = ranked(steps, scores)
    others = sorted(set(steps).difference(best), reverse=True)
    return {*(best + others)[:keep], *sorted(steps)[-1:]}
