"""The sequence that Whisper is taught for a row."""

from typing import NamedTuple

from asr_train.core.batch import Row
from asr_train.models.families.whisper.prefix import Prefixes
from asr_train.models.families.whisper.timestamps import Timestamps

# Whisper's own segments last a few seconds. A much longer one has places for more timestamps, which are not known.
LONGEST_WHOLE_SEGMENT = 10.0


class Target(NamedTuple):
    inputs: list[int]
    outputs: list[int]  # what follows each of the last inputs; those before them are the prompt
    may_be_split: list[bool]  # for each output: whether a timestamp in its place would be no mistake


class Targets(NamedTuple):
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
        may_be_split = [*[False] * (len(outputs) - len(may_be_split) - 1), *may_be_split, False]
        return Target([*self._prompt(row, self.most_positions - len(inputs)), *inputs], outputs, may_be_split)

    def _text(self, row: Row) -> tuple[list[int], list[bool]]:
        if not (row.window and row.window.timed):
            tokens = list(row.tokens[1:] if row.window and list(row.tokens[:1]) == [self.space] else row.tokens)
            return tokens, [False] * len(tokens)
        tokens = []
        may_be_split = []
        for segment in row.window.segments:
            written = self.timestamps.written(segment)
            is_long = segment.end is not None and segment.end - segment.start > LONGEST_WHOLE_SEGMENT
            may_be_split += [is_long and 1 < place < len(written) - 1 for place in range(len(written))]
            tokens += written
        if tokens:
            return (tokens, may_be_split)
        return ([self.timestamps.first], [False])

    def _prompt(self, row: Row, room: int) -> list[int]:
        """The end of the earlier text, in at most half of the positions, as every runtime gives it."""
        if not row.window:
            return []
        parts = (self.timestamps.written(each) if row.window.timed else each.tokens for each in row.window.earlier)
        tokens = [token for part in parts for token in part]
        most = min(room, self.most_positions // 2) - 1
        if tokens and most > 0:
            return [self.timestamps.start_of_earlier, *tokens[-most:]]
        return []
