"""Times the transducer's loss beside torchaudio's and NeMo's, forward and backward, with the same joiner.

pip install --no-deps --target NEMO nemo_toolkit==3.0.0 numba llvmlite
python benchmarks/transducer_loss.py --nemo NEMO

Each loss gets a process of its own. Its memory is how far that process's peak grows beyond what it held before.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torchaudio.functional import rnnt_loss

from asr_train.core.batch import Batch
from asr_train.models.config import TransducerConfig
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.outputs import Encoded

ROWS, FRAMES, TOKENS, CLASSES, WIDTH = 8, 250, 50, 500, 512
OURS = {
    "pruned, the default": TransducerConfig(WIDTH),
    "pruned, any number of tokens a frame": TransducerConfig(WIDTH, one_token_a_frame=False),
    "full, any number of tokens a frame": TransducerConfig(WIDTH, prune_range=None, one_token_a_frame=False),
}


def nemos_loss(folder: Path) -> Callable[..., Tensor]:
    """The loss alone is imported. The packages above it would import all of NeMo's requirements."""
    sys.path.append(str(folder))
    for name in ("nemo.collections.asr", "nemo.core", "nemo.core.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder / name.replace(".", "/"))]
    from nemo.collections.asr.parts.numba.rnnt_loss import RNNTLossNumba

    loss = RNNTLossNumba(blank=CLASSES - 1, reduction="sum")
    return lambda logits, *others: loss(logits, *(each.long() for each in others))


def measure(name: str, nemo: Path | None, rounds: int) -> tuple[float, float, float]:
    """Seconds, megabytes and the loss."""
    torch.manual_seed(0)
    head = TransducerHead(list(OURS.values())[-1], WIDTH, CLASSES, 1.0, 0.0, 1.0)
    states, targets = torch.randn(ROWS, FRAMES, WIDTH, requires_grad=True), torch.randint(CLASSES - 1, (ROWS, TOKENS))
    frames, tokens = torch.full((ROWS,), FRAMES), torch.full((ROWS,), TOKENS)
    if name in OURS:
        weights, head = head.state_dict(), TransducerHead(OURS[name], WIDTH, CLASSES, 1.0, 0.0, 1.0)
        head.load_state_dict(weights, strict=False)
    peer = nemos_loss(nemo) if nemo and name == "NeMo" else partial(rnnt_loss, reduction="sum")

    def step() -> float:
        if name in OURS:
            terms = head.sums(Encoded(states, frames), Batch.of([], []), targets.tolist())
        else:
            contexts = torch.nn.functional.pad(targets, (2, 0), value=head.blank).unfold(1, 2, 1)
            expected = head.from_predictor(head.predict(contexts))
            logits = head.join(head.from_encoder(states)[:, :, None], expected[:, None])
            terms = {"transducer": peer(logits, targets.int(), frames.int(), tokens.int())}
        sum(each.sum() for each in terms.values()).backward()
        return terms["transducer"].sum().item()

    before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(rounds):
        started, loss = time.perf_counter(), step()
        times.append(time.perf_counter() - started)
    return statistics.median(times), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nemo", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Loss | Seconds | Memory (MB) | Value |\n|---|---|---|---|")
    for name in (*OURS, "torchaudio", *["NeMo"] * bool(options.nemo)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, megabytes, loss = pool.apply(measure, (name, options.nemo, options.rounds))
        print(f"| {name} | {seconds:.2f} | {megabytes:,.0f} | {loss:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
