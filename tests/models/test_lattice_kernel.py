"""The sums over a lattice's paths: against every path, and in Triton against the loop."""

import math
import sys

import pytest
import torch

from asr_train.models.heads.transducer import paths
from asr_train.models.heads.transducer.paths import STAY, Move
from tests.support.harness import finish, program

MOVES = [STAY, Move(1, 1), Move(2, 0), Move(3, 1)]


def random_lattice(seed, moves, rows, steps, positions):
    draw = torch.Generator().manual_seed(seed)
    leaving = {move: torch.randn(rows, steps, positions, generator=draw, dtype=torch.float64) for move in moves}
    for scores in leaving.values():
        scores[torch.rand(scores.shape, generator=draw) < 0.1] = -torch.inf
    return leaving, torch.randint(positions, (rows,), generator=draw)


def every_path(moves, step, position, end):
    if (step, position) == end:
        yield []
    for move in moves:
        if step + move.steps <= end[0] and position + move.positions <= end[1]:
            for rest in every_path(moves, step + move.steps, position + move.positions, end):
                yield [(move, step, position), *rest]


@pytest.mark.parametrize("seed", range(12))
def test_the_sums_are_those_of_all_paths(seed):
    moves = MOVES[: 2 + seed % 3]
    steps = 1 + seed // 2
    leaving, ends = random_lattice(seed, moves, 4, steps, 3)
    totals, taken = paths.sum_over_paths(leaving, ends)
    for row, end in enumerate(ends.tolist()):
        through = {move: torch.zeros(steps, 3, dtype=torch.float64) for move in moves}
        total = 0.0
        for path in every_path(moves, 0, 0, (steps, end)):
            probability = math.exp(sum(leaving[move][row, step, position] for move, step, position in path))
            total += probability
            for move, step, position in path:
                through[move][step, position] += probability
        assert totals[row].exp().item() == pytest.approx(total)
        for move in moves:
            torch.testing.assert_close(taken[move][row], through[move] / (total or 1))


def require_the_loops_sums(recurrence_for, device, steps):
    for count, positions in ((2, 1), (2, 9), (4, 9), (2, 130)):
        leaving, ends = random_lattice(positions, MOVES[:count], 2, steps, positions)
        leaving[STAY][1, 0] = torch.nan if count == 4 else 0.0
        expected = paths.sum_over_paths(leaving, ends)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(paths, "recurrence_for", recurrence_for)
            found = paths.sum_over_paths({move: each.to(device) for move, each in leaving.items()}, ends.to(device))
        torch.testing.assert_close(found, expected, equal_nan=True, check_device=False)


def test_the_kernel_gives_the_loops_sums_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code = f"""
from functools import partial
from asr_train.models.heads.transducer.kernel import in_one_kernel
from {__name__} import require_the_loops_sums
require_the_loops_sums(lambda device, reach, lanes: partial(in_one_kernel, lanes=lanes), "cpu", steps=12)
"""
    finish(program(sys.executable, "-c", code)).succeeded()


def test_the_kernel_compiles_for_a_gpu_with_a_barrier_between_steps(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from asr_train.models.heads.transducer.kernel import sum_steps

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"reach": 2, "lanes": 128}
    signature = {"arcs": "*fp64", "sums": "*fp64", "steps": "i32", "positions": "i32"}
    source = triton.compiler.ASTSource(sum_steps, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32))
    assert compiled.asm["cubin"]
    assert "bar.sync" in compiled.asm["ptx"]


@pytest.mark.gpu
def test_a_gpu_uses_the_kernel():
    assert paths.recurrence_for(torch.device("cuda", 0), 1, 128) is not paths.step_by_step
    require_the_loops_sums(paths.recurrence_for, "cuda", steps=400)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel would work")
def test_the_loop_stands_in_where_the_kernel_fails(caplog):
    assert paths.recurrence_for.__wrapped__(torch.device("cuda", 0), 1, 128) is paths.step_by_step
    assert "its Triton kernel does not work here" in caplog.text
