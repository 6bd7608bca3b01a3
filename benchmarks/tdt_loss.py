"""Times the TDT loss beside transformers', forward and backward, from given logits and with a joiner before them.

python benchmarks/tdt_loss.py
"""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.loss.loss_tdt import tdt_loss

from asr_train.cli.process import keep_freed_memory
from asr_train.core.batch import Batch
from asr_train.models.families.general.transducer import RecurrentTransducer
from asr_train.models.heads.transducer.durations import losses
from asr_train.models.outputs import Encoded

ROWS, FRAMES, TOKENS, CLASSES, WIDTH = 8, 250, 50, 500, 512
BLANK, DURATIONS = CLASSES - 1, (0, 1, 2, 3, 4)


class Given(NamedTuple):
    """Logits that are at hand already."""

    logits: Tensor
    classes: int = CLASSES

    def within(self, row: int, frames: slice, positions: slice) -> Tensor:
        return self.logits[row, frames, positions]

    def at(self, rows: Tensor, frames: Tensor, positions: Tensor) -> Tensor:
        return self.logits[rows, frames, positions]


def report(name: str, compute: Callable[[], Tensor], inputs: list[Tensor], rounds: int) -> None:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        torch.autograd.grad(total := compute().sum(), inputs)
        times.append(time.perf_counter() - started)
    print(f"| {name} | {statistics.median(times):.2f} | {total.item():,.1f} |", flush=True)


def main() -> None:
    keep_freed_memory()  # as training does, and for both sides
    torch.manual_seed(0)
    encoder = {"num_hidden_layers": 0, "hidden_size": 16}
    sizes = {"vocab_size": CLASSES, "blank_token_id": BLANK, "decoder_hidden_size": WIDTH, "num_decoder_layers": 1}
    network = transformers.ParakeetForTDT(transformers.ParakeetTDTConfig(encoder_config=encoder, **sizes))
    head = RecurrentTransducer(network, 1.0)
    states, targets = torch.randn(ROWS, FRAMES, WIDTH, requires_grad=True), torch.randint(BLANK, (ROWS, TOKENS))
    frames, tokens = torch.full((ROWS,), FRAMES), torch.full((ROWS,), TOKENS)

    def joined() -> Tensor:
        return network.joint(network.decoder(F.pad(targets, (1, 0), value=BLANK))[:, None], states[:, :, None])

    def ours(logits: Tensor) -> Tensor:
        return losses(Given(logits), F.pad(targets, (0, 1)), torch.stack([frames, tokens], 1), BLANK, DURATIONS)

    def theirs(logits: Tensor) -> Tensor:
        return tdt_loss(
            logits[..., :CLASSES], logits[..., CLASSES:], targets, frames, tokens, BLANK, DURATIONS, reduction="none"
        )

    given, encoded = joined().detach().requires_grad_(), Encoded(states, frames)
    trained = [states, *network.decoder.parameters(), *network.joint.parameters()]
    print("| Loss | Seconds | Value |\n|---|---|---|")
    report("ours, from logits", lambda: ours(given), [given], 5)
    report("transformers', from logits", lambda: theirs(given), [given], 5)
    report(
        "ours, with the joiner",
        lambda: head.sums(encoded, Batch.of([], []), targets.tolist())["transducer"],
        trained,
        3,
    )
    report("transformers', with the joiner", lambda: theirs(joined()), trained, 3)


if __name__ == "__main__":
    main()
