"""The time of `ctc_beam` for a recording and for one ten times as long, on random scores with 6,000 classes."""

import statistics
import time

import torch

from asr_train.search.beam import CtcBeam
from asr_train.search.hypothesis import SearchOptions

CLASSES, BEAM, ROUNDS = 6_000, 8, 7


def seconds(scores: torch.Tensor) -> float:
    started = time.process_time()
    beam = CtcBeam(0, SearchOptions(BEAM))
    beam.read(scores)
    beam.hypotheses()
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    scores = (4 * torch.randn(25_000, CLASSES, generator=torch.Generator().manual_seed(0))).log_softmax(1)
    print("| Frames | Seconds | Seconds for a tenth of them | Ratio |\n|---|---|---|---|")
    for frames in (2_500, 25_000):
        whole, tenths = scores[:frames], scores[:frames].chunk(10)
        rounds = [(seconds(whole), statistics.mean(map(seconds, tenths))) for _ in range(ROUNDS)]
        long, short = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {frames:,} | {long:.3g} | {short:.3g} | {statistics.median(a / b for a, b in rounds):.1f} |")


if __name__ == "__main__":
    main()
