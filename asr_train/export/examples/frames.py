"""The model's own search of CTC and transducers, for scores that another runtime computes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asr_train.export.examples.languages import ScriptRule
from asr_train.search.beam import Choices, CtcBeam, TransducerBeam
from asr_train.search.hypothesis import Hypothesis, SearchOptions
from asr_train.search.phrases import PhraseScorer
from asr_train.search.scorer import Scorer
from asr_train.search.token_lm import LM, TokenModel, TokenScorer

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

    def __init__(self, folder: Path, decoding: dict[str, Any], language: str | None = None) -> None:
        self.head = decoding["head"]
        self.blank = self.head["blank"]
        self.script = ScriptRule(decoding, language)
        scorers: list[Scorer] = []
        if decoding.get("lm"):
            scorers.append(TokenScorer(TokenModel.read(folder / LM), **decoding["lm"]))
        if decoding["phrases"]:
            scorers.append(PhraseScorer(**decoding["phrases"]))
        self.options = SearchOptions(decoding["beam"], scorers=scorers)

    def ctc_tokens(self, logits: np.ndarray) -> list[int]:
        """The best tokens for [frames, classes]."""
        return self.script.search(partial(self._search_ctc, _log_softmax(logits))).tokens

    def transducer_tokens(self, frames: Any, predict: Predict, join: Join) -> list[int]:
        """The best tokens for the encoder's [frames, width]."""
        return self.script.search(partial(self._search_transducer, frames, predict, join)).tokens

    def _search_ctc(self, free: np.ndarray, banned: Sequence[int]) -> Hypothesis:
        scores, gains = _without_tokens(free, banned, self.blank)
        if not (self.options.beam or self.options.scorers):
            classes = scores.argmax(1)
            tokens = [token for token, _ in groupby(classes.tolist()) if token != self.blank]
            return Hypothesis(tokens, 0.0, float(free[np.arange(len(free)), classes].sum()))
        beam = CtcBeam(self.blank, self.options)
        beam.read(scores)
        best = beam.hypotheses()[0]
        return self._with_own_log_probability(best, sum(gains[each.frame] for each in best.emissions))

    def _search_transducer(self, frames: Any, predict: Predict, join: Join, banned: Sequence[int]) -> Hypothesis:
        head = self.head
        beam = TransducerBeam(self.blank, self.options, head["context"], head["most_tokens_a_frame"], len(frames))
        gains: dict[tuple[int, int], float] = {}  # by the frame and the token before
        while beam.frame < len(frames):
            paths = beam.due()
            for path in paths:
                if path.predictor_out is None:
                    path.predictor_out, path.predictor_state = predict(path.context, path.predictor_state)
            logits = join(frames[beam.frame], [path.predictor_out for path in paths])
            scores, of_paths = _without_tokens(_log_softmax(logits[:, : head["classes"]]), banned, self.blank)
            gains |= {(beam.frame, path.context[-1]): gain for path, gain in zip(paths, of_paths, strict=True)}
            beam.step(beam.choices(scores), self._durations(logits[:, head["classes"] :], beam.durations_to_try))
        best = beam.hypotheses()[0]
        steps = zip([each.frame for each in best.emissions], [self.blank, *best.tokens], strict=False)
        return self._with_own_log_probability(best, sum(gains[step] for step in steps))

    def _with_own_log_probability(self, best: Hypothesis, gain: float) -> Hypothesis:
        """Takes off what a ban and the scorers have added. That leaves the sum over the alignments in the beam."""
        for scorer in self.options.scorers:
            scored = scorer.start()
            for token in best.tokens:
                (scored,) = scorer.extend(scored, token)
            gain += scorer.finish(scored)
        return best._replace(log_probability=best.score - gain)

    def _durations(self, logits: np.ndarray, count: int) -> Iterator[Choices]:
        if not self.head["durations"]:
            return repeat([(0.0, 0)])
        rows = (zip(scores, self.head["durations"], strict=True) for scores in _log_softmax(logits).tolist())
        return (sorted(row, key=lambda choice: -choice[0])[:count] for row in rows)


def _without_tokens(scores: Any, banned: Sequence[int], blank: int) -> tuple[Any, list[float]]:
    """Gives the share of the banned tokens to the others, but not to the blank. Also returns each row's gain."""
    if not banned:
        return scores, [0.0] * len(scores)
    tokens = scores.copy()
    tokens[:, blank] = -np.inf
    total = np.logaddexp.reduce(tokens, 1)
    tokens[:, banned] = -np.inf
    gains = np.nan_to_num(total - np.logaddexp.reduce(tokens, 1), posinf=0.0)
    tokens += gains[:, None]
    tokens[:, blank] = scores[:, blank]
    return tokens, gains.tolist()


def _log_softmax(logits: np.ndarray) -> Any:
    shifted = logits - logits.max(1, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(1, keepdims=True))).view(_Scores)
