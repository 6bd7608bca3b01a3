"""The model's own search of CTC and transducers, for scores that another runtime computes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np

from asr_train.search.beam import Choices, CtcBeam, TransducerBeam
from asr_train.search.hypothesis import SearchOptions
from asr_train.search.phrases import PhraseScorer

# Takes a path's last tokens, and its state before the last one. Gives the predictor's [width] of output, and its state.
Predict = Callable[[Sequence[int], Any], tuple[Any, Any]]
Join = Callable[[Any, list[Any]], np.ndarray]  # a frame and the paths' outputs -> [paths, classes and durations]


class _Top(NamedTuple):
    values: np.ndarray
    indices: np.ndarray


class _Scores(np.ndarray):
    """An array with the one method of a tensor that the beam calls."""

    def topk(self, count: int) -> _Top:
        some = np.argpartition(-self, count - 1, 1)[:, :count]
        order = np.argsort(-np.take_along_axis(self, some, 1), 1, kind="stable")
        indices = np.take_along_axis(some, order, 1)
        return _Top(np.take_along_axis(self, indices, 1), indices)


class FrameSearch:
    """Searches as the export's decoding settings say."""

    def __init__(self, decoding: dict[str, Any]) -> None:
        self.head = decoding["head"]
        self.blank = self.head["blank"]
        scorers = []
        if decoding["phrases"]:
            scorers.append(PhraseScorer(**decoding["phrases"]))
        self.options = SearchOptions(decoding["beam"], scorers=scorers)

    def ctc_tokens(self, logits: np.ndarray) -> list[int]:
        """The best tokens for [frames, classes]."""
        if not self.options.beam:
            return [token for token, _ in groupby(logits.argmax(1).tolist()) if token != self.blank]
        beam = CtcBeam(self.blank, self.options)
        beam.read(_log_softmax(logits))
        return beam.hypotheses()[0].tokens

    def transducer_tokens(self, frames: Any, predict: Predict, join: Join) -> list[int]:
        """The best tokens for the encoder's [frames, width]."""
        head = self.head
        beam = TransducerBeam(self.blank, self.options, head["context"], head["most_tokens_a_frame"], len(frames))
        while beam.frame < len(frames):
            paths = beam.due()
            for path in paths:
                if path.predictor_out is None:
                    path.predictor_out, path.predictor_state = predict(path.context, path.predictor_state)
            logits = join(frames[beam.frame], [path.predictor_out for path in paths])
            classes = beam.choices(_log_softmax(logits[:, : head["classes"]]))
            beam.step(classes, self._durations(logits[:, head["classes"] :], beam.durations_to_try))
        return beam.hypotheses()[0].tokens

    def _durations(self, logits: np.ndarray, count: int) -> Iterator[Choices]:
        if not self.head["durations"]:
            return repeat([(0.0, 0)])
        rows = (zip(scores, self.head["durations"], strict=True) for scores in _log_softmax(logits).tolist())
        return (sorted(row, key=lambda choice: -choice[0])[:count] for row in rows)


def _log_softmax(logits: np.ndarray) -> Any:
    shifted = logits - logits.max(1, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(1, keepdims=True))).view(_Scores)
