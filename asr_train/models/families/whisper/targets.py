"""The sequence that Whisper is taught for a row, and the timestamp tokens in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from asr_train.core.batch import Row
from asr_train.core.windows import TimedTokens, WindowTranscript
from asr_train.models.families.whisper.prefix import Prefixes

STEP_SECONDS = 0.02  # between two timestamp tokens
_LATEST_FIRST = 50  # steps; Whisper never starts a window's first segment after one second
# Whisper's own segments last a few seconds. A much longer one has places for more timestamps, which are not known.
LONGEST_WHOLE_SEGMENT = 10.0


@dataclass(frozen=True)
class Timestamps:
    """Writes segments with timestamp tokens, reads them back, and says where a search may put them."""

    no_timestamps: int  # the other special tokens lie around this one, in every Whisper
    end: int
    steps: int  # in a window

    @property
    def first(self) -> int:
        return self.no_timestamps + 1

    @property
    def after(self) -> int:
        """The token after the last timestamp. Tokens that were added to the vocabulary start here, and are text."""
        return self.first + self.steps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def start_of_earlier(self) -> int:
        return self.no_timestamps - 2

    def is_time(self, token: int) -> bool:
        return self.first <= token < self.after

    def token(self, seconds: float) -> int:
        return self.first + min(round(seconds / STEP_SECONDS), self.steps)

    def written(self, segment: TimedTokens) -> list[int]:
        """The tokens of a segment with its times. One that the window cuts gets its start alone."""
        start = self.token(segment.start)
        if segment.end is None:
            return [start]
        return [start, *segment.tokens, self.token(segment.end)]

    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]:
        found: list[TimedTokens] = []
        for token in tokens:
            seconds = round((token - self.first) * STEP_SECONDS, 2)
            is_open = found and found[-1].end is None
            if not self.is_time(token):
                found[-1] = found[-1]._replace(tokens=[*found[-1].tokens, token])
            elif is_open:
                found[-1] = found[-1]._replace(end=seconds)
            else:
                found.append(TimedTokens(seconds, None, []))
        return found

    def rule(self, logits: Tensor, written: list[list[int]]) -> None:
        """Rules out, in place, the next tokens that would break the form of segments.

        Each is a time, some text and a later time, and none starts before the last one's end.
        """
        first = self.first
        after = self.after
        logits[:, self.end + 1 : first] = -torch.inf
        for scores, tokens in zip(logits, written, strict=True):
            times = [token for token in tokens if first <= token < after]
            if not tokens:
                scores[:first] = -torch.inf
                scores[min(first + _LATEST_FIRST + 1, after) :] = -torch.inf
            elif not self.is_time(tokens[-1]):  # within a segment
                scores[first : times[-1] + 1] = -torch.inf
            elif len(times) % 2:  # at its start
                scores[first:after] = -torch.inf
            else:
                scores[: self.end] = -torch.inf
                scores[first : times[-1]] = -torch.inf
                scores[after:] = -torch.inf
        # The probability of a time is spread over many tokens, which together may outweigh the likeliest word.
        likeliest_word = logits[:, :first].amax(1)
        if logits.shape[1] > after:
            likeliest_word = likeliest_word.maximum(logits[:, after:].amax(1))
        time_is_likelier = (logits[:, first:after].logsumexp(1) > likeliest_word)[:, None]
        logits[:, :first].masked_fill_(time_is_likelier, -torch.inf)
        logits[:, after:].masked_fill_(time_is_likelier, -torch.inf)


class Target(NamedTuple):
    inputs: list[int]
    outputs: list[int]  # what follows each of the last inputs; those before them are the prompt
    may_be_split: list[bool]  # for each output: whether a timestamp in its place would be no mistake


class Targets(NamedTuple):
    """Makes the decoder's inputs and outputs for a row."""

    prefixes: Prefixes
    timestamps: Timestamps
    space: int
    most_positions: int

    def of(self, row: Row) -> Target:
        window = row.window
        times = self.timestamps
        prefix = self.prefixes.of(row.utterance, timed=bool(window and window.timed))
        text, may_be_split = self._text(row)
        inputs = [*prefix, *text]
        outputs = [*prefix[1:], *text, times.end]
        if window and not window.segments and self.prefixes.multilingual:
            outputs[0] = times.no_speech
        elif window and not window.segments:  # an English model has no language token for it to take the place of
            inputs = prefix[:1]
            outputs = [times.no_speech]
            may_be_split = []
        before_the_text = [False] * (len(outputs) - len(may_be_split) - 1)
        prompt = self._prompt(row, self.most_positions - len(inputs))
        return Target(prompt + inputs, outputs, [*before_the_text, *may_be_split, False])

    def _text(self, row: Row) -> tuple[list[int], list[bool]]:
        """The tokens after the prefix, and for each whether a timestamp in its place would be no mistake."""
        if row.window and row.window.timed:
            return self._timed_text(row.window)
        tokens = list(row.tokens)
        if row.window and tokens[:1] == [self.space]:
            tokens = tokens[1:]
        return tokens, [False] * len(tokens)

    def _timed_text(self, window: WindowTranscript) -> tuple[list[int], list[bool]]:
        if not window.segments:
            return [self.timestamps.first], [False]
        tokens = []
        may_be_split = []
        for segment in window.segments:
            own = self.timestamps.written(segment)
            is_long = segment.end is not None and segment.end - segment.start > LONGEST_WHOLE_SEGMENT
            may_be_split += [is_long and 1 < place < len(own) - 1 for place in range(len(own))]
            tokens += own
        return tokens, may_be_split

    def _prompt(self, row: Row, room: int) -> list[int]:
        """The end of the earlier text, in at most half of the positions, as every runtime gives it."""
        if not row.window:
            return []
        tokens: list[int] = []
        for segment in row.window.earlier:
            if row.window.timed:
                tokens += self.timestamps.written(segment)
            else:
                tokens += segment.tokens
        most = min(room, self.most_positions // 2) - 1
        if tokens and most > 0:
            return [self.timestamps.start_of_earlier, *tokens[-most:]]
        return []
