"""The places at which long utterances are split into segments, for a model that is taught timestamps."""

from collections.abc import Sequence

import numpy as np

from asr_train.core.batch import TimedTokens

SHORTEST_SEGMENT, WHOLE_SEGMENT = 2.0, 5.0  # seconds; one of up to the second length is never split

# In the utterance at `row`, the segment before `token` ends at `end`, and the next one starts at `start` seconds.
BREAK = np.dtype([("row", np.int64), ("token", np.int32), ("end", np.float32), ("start", np.float32)])


def segments_between(breaks: np.ndarray, tokens: Sequence[int], seconds: float) -> list[TimedTokens]:
    """`breaks` are those of one utterance, in order."""
    edges = [0, *breaks["token"].tolist(), len(tokens)]
    spans = zip([0.0, *breaks["start"].tolist()], [*breaks["end"].tolist(), seconds], edges, edges[1:], strict=False)
    return [TimedTokens(start, end, tokens[first:last]) for start, end, first, last in spans if first < last]
