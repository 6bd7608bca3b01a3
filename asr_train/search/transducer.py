"""Beam searches for transducers. A beam of 1 is greedy search."""

import math
from collections.abc import Sequence
from itertools import product

from asr_train.search.beam import Beam, Choices, Path
from asr_train.search.hotwords import Hotwords


class TransducerBeam(Beam):
    """With at most one token a frame."""

    def read(self, choices: Sequence[Choices]) -> None:
        """Takes one frame's choices for each of its paths."""
        options = [
            (path.score + gain, gain, token, path.prefix)
            for path, own in zip(self.paths, choices, strict=True)
            for gain, token in (own if self.size > 1 or self.hotwords else own[:1])
            if path.score + gain > -math.inf
        ]
        grown: dict[int, Path] = {}
        present = {path.prefix.key for path in self.paths}  # only these can be reached twice, and so rise in rank
        for score, gain, token, prefix in sorted(options, key=lambda option: -option[0]):
            key = prefix.key if token == self.blank else prefix.key_after(token)
            known = grown.get(key)
            if known:
                grown[key] = _merged(known, score)
            elif len(grown) < self.size or key in present or self.hotwords:
                grown[key] = Path(prefix if token == self.blank else self.longer(prefix, token, gain), score)
        self.keep_best(grown.values())


class DurationBeam(Beam):
    """A choice lasts any number of frames. So paths wait at frames of their own, and the earliest go on."""

    def __init__(self, blank: int, size: int, hotwords: Hotwords | None, most_a_frame: int) -> None:
        super().__init__(blank, size, hotwords)
        self.most_a_frame = most_a_frame

    @property
    def due(self) -> list[Path]:
        return [path for path in self.paths if path.frame == self.frames]

    def read(self, choices: Sequence[Choices], durations: Sequence[Choices], length: int) -> None:
        """Takes the likeliest classes and durations for each path that is due. The clip has `length` frames."""
        tried = None if self.size > 1 or self.hotwords else 1
        options = [
            (path.score + gain + for_duration, gain, token, duration, path)
            for path, own, own_durations in zip(self.due, choices, durations, strict=True)
            for (gain, token), (for_duration, duration) in product(own[:tried], own_durations[:tried])
            if path.score + gain + for_duration > -math.inf
        ]
        grown = {(path.prefix.key, path.frame): path for path in self.paths if path.frame > self.frames}
        for score, gain, token, duration, path in sorted(options, key=lambda option: -option[0]):
            is_blank = token == self.blank
            frames = duration or int(is_blank or path.written + 1 >= self.most_a_frame)
            frame = min(self.frames + frames, length)
            key = path.prefix.key if is_blank else path.prefix.key_after(token), frame
            known = grown.get(key)
            if known:
                grown[key] = _merged(known, score)
            else:
                prefix = path.prefix if is_blank else self.longer(path.prefix, token, gain, max(duration, 1))
                grown[key] = Path(prefix, score, frame=frame, written=0 if frames else path.written + 1)
        self.keep_best(grown.values())
        self.frames = min(path.frame for path in self.paths) if grown else length


def _merged(path: Path, score: float) -> Path:
    """With another alignment of its tokens. The one that was found first gives the times."""
    high = max(path.score, score)
    low = min(path.score, score)
    return path._replace(score=high + math.log1p(math.exp(low - high)))
