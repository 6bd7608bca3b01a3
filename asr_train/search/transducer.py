"""Beam search for a transducer, with at most one token a frame. A beam of 1 is greedy search."""

import math
from collections.abc import Sequence

from asr_train.search.beam import Beam, Choices, Path


class TransducerBeam(Beam):
    def read(self, choices: Sequence[Choices]) -> None:
        """Takes one frame's choices for each of its paths."""
        options = [
            (path.score + gain, gain, token, path.prefix)
            for path, own in zip(self.paths, choices, strict=True)
            for gain, token in (own if self.size > 1 or self.hotwords else own[:1])
            if path.score + gain > -math.inf
        ]
        grown: dict[int, Path] = {}
        for score, gain, token, prefix in sorted(options, key=lambda option: -option[0]):
            key = prefix.key if token == self.blank else prefix.key_after(token)
            if known := grown.get(key):  # the likelier alignment gives the times
                grown[key] = Path(known.prefix, known.score + math.log1p(math.exp(score - known.score)))
            else:
                grown[key] = Path(prefix if token == self.blank else self.longer(prefix, token, gain), score)
        self.keep_best(grown.values())
