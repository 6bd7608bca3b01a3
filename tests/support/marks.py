"""Which cases of a slow test CI runs."""

import pytest


def exhaustive_but(cases, *kept):
    return [case if case in kept else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
