"""Whisper's timestamp tokens: how segments are written with them and read back, and where a search may put them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asr_train.core.windows import TimedTokens

STEP_SECONDS = 0.02
_LATEST_FIRST = 50  # steps; Whisper never starts a window's first segment after one second


@dataclass(frozen=True)
class Timestamps:
    no_timestamps: int  # the other special tokens lie around this one, in every Whisper
    end: int
    steps: int  # in a window

    @property
    def first(self) -> int:
        return self.no_timestamps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def start_of_earlier(self) -> int:
        return self.no_timestamps - 2

    def token(self, seconds: float) -> int:
        return self.first + min(round(seconds / STEP_SECONDS), self.steps)

    def written(self, segment: TimedTokens) -> list[int]:
        """A segment that the window cuts gets its start alone."""
        start = self.token(segment.start)
        if segment.end is None:
            return [start]
        return [start, *segment.tokens, self.token(segment.end)]

    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]:
        found: list[TimedTokens] = []
        for token in tokens:
            seconds = round((token - self.first) * STEP_SECONDS, 2)
            is_open = found and found[-1].end is None
            if token < self.first:
                found[-1] = found[-1]._replace(tokens=[*found[-1].tokens, token])
            elif is_open:
                found[-1] = found[-1]._replace(end=seconds)
            else:
                found.append(TimedTokens(seconds, None, []))
        return found

    def rule(self, logits: Tensor, written: list[list[int]]) -> None:
        """Each segment is a time, some text and a later time, and none starts before the last one's end."""
        first = self.first
        logits[:, self.end + 1 : first] = -torch.inf
        for scores, tokens in zip(logits, written, strict=True):
            times = [token for token in tokens if token >= first]
            if not tokens:
                scores[:first] = scores[first + _LATEST_FIRST + 1 :] = -torch.inf
            elif tokens[-1] < first:  # within a segment
                scores[first : times[-1] + 1] = -torch.inf
            elif len(times) % 2:  # at its start
                scores[first:] = -torch.inf
            else:
                scores[: self.end] = scores[first : times[-1]] = -torch.inf
        # The probability of a time is spread over many tokens, which together may outweigh the likeliest word.
        time_is_likelier = logits[:, first:].logsumexp(1) > logits[:, :first].amax(1)
        logits[:, :first].masked_fill_(time_is_likelier[:, None], -torch.inf)
