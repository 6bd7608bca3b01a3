"""Times the TDT loss beside transformers', forward and backward, from given logits and with a joiner before them.

python benchmarks/tdt_loss.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.loss.loss_tdt import tdt_loss

from asr_train.core.batch import Batch
from asr_train.models.families.general.transducer_head import RecurrentTransducer
from asr_train.models.heads.transducer.durations import arc_scores, arcs_of, gradient_carrier, sum_over_paths
from asr_train.models.outputs import Encoded

ROWS, FRAMES, TOKENS, CLASSES, WIDTH = 8, 250, 50, 500, 512
BLANK, DURATIONS = CLASSES - 1, (0, 1, 2, 3, 4)


def report(name: str, losses: Callable[[], Tensor], rounds: int) -> None:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        (total := losses().sum()).backward()
        times.append(time.perf_counter() - started)
    print(f"| {name} | {statistics.median(times):.2f} | {total.item():,.1f} |", flush=True)


def main() -> None:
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
        scores = arc_scores(logits, F.pad(targets, (0, 1))[:, None].expand(logits.shape[:3]), BLANK, DURATIONS)
        losses, taken = sum_over_paths(scores, arcs_of(DURATIONS), frames, tokens)
        return losses + gradient_carrier(scores, taken).sum((1, 2))

    def theirs(logits: Tensor) -> Tensor:
        return tdt_loss(
            logits[..., :CLASSES], logits[..., CLASSES:], targets, frames, tokens, BLANK, DURATIONS, reduction="none"
        )

    given, encoded = joined().detach().requires_grad_(), Encoded(states, frames)
    print("| Loss | Seconds | Value |\n|---|---|---|")
    report("ours, from logits", lambda: ours(given), 5)
    report("transformers', from logits", lambda: theirs(given), 3)
    report("ours, with the joiner", lambda: head.sums(encoded, Batch.of([], []), targets.tolist())["transducer"], 3)
    report("transformers', with the joiner", lambda: theirs(joined()), 1)


if __name__ == "__main__":
    main()
