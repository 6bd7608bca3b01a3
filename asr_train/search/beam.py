"""The frame-synchronous beam search, for CTC and for transducers with and without durations.

`Beam` is the search: it scores, merges, prunes and ranks. Its subclasses say only which arcs leave a path in a frame.
A beam may be given its frames in any number of parts, so it serves streams too.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asr_train.search.hypothesis import Emission, Hypothesis, SearchOptions
from asr_train.search.scorer import UNSCORED, Scored, combined

if TYPE_CHECKING:  # exports run this search without torch
    from torch import Tensor

Choices = list[tuple[float, int]]  # log-probabilities with their classes or durations, best first

_EXTRA_CHOICE_MARGIN = 14.0  # nats below the best class, within which a scorer's extra choices are tried
_LEXICON_MARGIN = 16.0  # nats below the best path's best class, within which a token is looked up in a lexicon
_ROWS_AT_ONCE = 128  # a whole recording's choices would leave the cache, and give the garbage collector work
_IMPOSSIBLE = -math.inf

# A linked list of emissions, the last one first, so that a frame costs the same however many there are.
_History = tuple[Emission, "_History"] | None


@dataclass(eq=False, slots=True)
class Path:
    """A hypothesis in the beam. It stands for all of its alignments that have stayed there."""

    key: int  # a hash of the tokens
    context: tuple[int, ...]  # the last few tokens
    history: _History
    scored: Scored
    score: float  # the model's log-probability, summed over the alignments
    frame: int  # the next that it reads
    blank_share: float = 0.0  # CTC: the share of that probability that ends in a blank
    tokens_in_frame: int = 0  # transducers: how many it has written without leaving that frame
    # Transducers. The output is None until the predictor has read the last token, and the state is then the one before.
    predictor_out: Tensor | None = None
    predictor_state: Any = None

    def emissions(self) -> list[Emission]:
        emissions = []
        history = self.history
        while history:
            emission, history = history
            emissions.append(emission)
        return emissions[::-1]


# A way into a path of the next step: its score, the path that it leaves, its scorers' verdict, the frame that it leads
# to, and the token with its log-probability and duration. Most are dropped, and a plain tuple is the cheapest to make.
_Arc = tuple[float, Path, Scored, int, int, float, int]


class Beam:
    """The hypotheses of one clip or stream."""

    def __init__(self, blank: int, options: SearchOptions, context: int = 1) -> None:
        """`context` is how many of the last tokens the model's next scores depend on."""
        self.blank = blank
        self.banned = options.banned
        self.size = options.beam or 1
        self.scorer = combined(options.scorers)
        self.has_lexicon = self.scorer is not None and self.scorer.has_lexicon
        self.classes_to_try = self.size + 1  # one may be the blank
        scored = self.scorer.start() if self.scorer else UNSCORED
        self.paths = [Path(0, (blank,) * context, None, scored, score=0.0, frame=0, blank_share=1.0)]
        self.frame = 0  # the earliest that a path has yet to read
        self.frames = 0  # how many it has been given
        # The candidates of the step in progress, by a key that is equal for those that must be merged.
        self._totals: dict[Hashable, float] = {}
        self._blank_totals: dict[Hashable, float] = {}
        self._best_arcs: dict[Hashable, _Arc] = {}

    def choices(self, scores: Tensor) -> Iterator[Choices]:
        """The classes worth trying, for each row of [rows, classes] of log-probabilities."""
        usual = self.classes_to_try
        count = max(usual, self.scorer.tokens_to_try) if self.scorer else usual
        for first in range(0, len(scores), _ROWS_AT_ONCE):
            part = scores[first : first + _ROWS_AT_ONCE]
            top = part.topk(min(count, part.shape[1]))
            blanks = part[:, self.blank].tolist() if self.has_lexicon else []
            for row, (values, classes) in enumerate(zip(top.values.tolist(), top.indices.tolist(), strict=True)):
                choices = list(zip(values, classes, strict=True))
                while len(choices) > usual and choices[-1][0] <= values[0] - _EXTRA_CHOICE_MARGIN:
                    choices.pop()
                if blanks and self.blank not in classes[: len(choices)]:  # the lexicon may forbid all the others
                    choices.append((blanks[row], self.blank))
                yield choices

    def hypotheses(self) -> list[Hypothesis]:
        """The hypotheses as if the audio ended here, best first."""
        found = [self._hypothesis(path) for path in self.paths]
        complete = [hypothesis for hypothesis, is_complete in found if is_complete]
        by_tokens: dict[tuple[int, ...], Hypothesis] = {}
        for hypothesis in complete or [hypothesis for hypothesis, _ in found]:
            tokens = tuple(hypothesis.tokens)
            known = by_tokens.get(tokens)
            if known:
                by_tokens[tokens] = known._replace(score=_log_add(known.score, hypothesis.score))
            else:
                by_tokens[tokens] = hypothesis
        return sorted(by_tokens.values(), key=lambda hypothesis: -hypothesis.score)[: self.size]

    def commit(self) -> None:
        """Keeps only the best path, and forgets its tokens and its score but not their effect on those to come."""
        best = max(self.paths, key=self._final_score)
        best.history = None
        best.score = 0.0 - best.scored.earned
        self.paths = [best]
        self.frame = best.frame

    def _final_score(self, path: Path) -> float:
        if self.scorer:
            return path.score + self.scorer.finish(path.scored)
        return path.score

    def _hypothesis(self, path: Path) -> tuple[Hypothesis, bool]:
        """A path as a hypothesis, and whether its last word is complete. One that is not is left out."""
        emissions = path.emissions()
        score = self._final_score(path)
        spelling = self.scorer.spelling(path.scored) if self.scorer else None
        if spelling is None:
            return Hypothesis([emission.token for emission in emissions], score, emissions=emissions), True
        kept = emissions[: len(emissions) - spelling.cut_off]
        return Hypothesis(spelling.tokens, score, emissions=kept), not spelling.cut_off

    def _floor(self, best_path: Path, its_choices: Choices) -> float:
        """The score, with the scorers' bonus, below which no token is written."""
        if not self.has_lexicon:
            return _IMPOSSIBLE
        return best_path.score + best_path.scored.bonus + its_choices[0][0] - _LEXICON_MARGIN

    def _stay(self, path: Path, score: float, frame: int, in_blank: bool = False) -> None:
        """Adds an arc that writes nothing. `in_blank` is for CTC, whose blank ends the effect of the last token."""
        if not score > _IMPOSSIBLE:  # or NaN
            return
        key: Hashable
        if not self.has_lexicon:
            key = (path.key, frame)
        elif in_blank:
            key = (path.scored.state, None, frame)
        else:
            key = (path.scored.state, path.context, frame)
        self._add(key, (score, path, path.scored, frame, self.blank, 0.0, 0))
        if in_blank:
            known = self._blank_totals.get(key)
            self._blank_totals[key] = score if known is None else _log_add(known, score)

    def _write(self, path: Path, score: float, frame: int, token: int, log_probability: float, duration: int) -> None:
        """Adds the arcs that write a token: one for each reading that the scorers have of it."""
        if not score > _IMPOSSIBLE:
            return
        if self.scorer is None:
            arc = (score, path, UNSCORED, frame, token, log_probability, duration)
            self._add((hash((path.key, token)), frame), arc)
            return
        for scored in self.scorer.extend(path.scored, token):
            arc = (score, path, scored, frame, token, log_probability, duration)
            if self.has_lexicon:
                self._add((scored.state, (*path.context[1:], token), frame), arc)
            else:
                self._add((hash((path.key, token)), frame), arc)

    def _add(self, key: Hashable, arc: _Arc) -> None:
        """Merges an arc into a candidate. The likeliest gives it its times, unless a waiting path has done so."""
        score = arc[0]
        known = self._best_arcs.setdefault(key, arc)
        if known is arc:
            self._totals[key] = score
            return
        self._totals[key] = _log_add(self._totals[key], score)
        if score > known[0] and known[1].frame == self.frame:
            self._best_arcs[key] = arc

    def _end_step(self) -> None:
        """Makes the best candidates the new paths, best first."""
        if not self._totals:  # the model's scores are NaN
            path = self.paths[0]
            path.score = _IMPOSSIBLE
            path.frame += 1
            self.paths = [path]
            self.frame = path.frame
            return
        self.paths = [self._path(key) for key in self._survivors()]
        self.frame = min([path.frame for path in self.paths])
        self._totals.clear()
        self._blank_totals.clear()
        self._best_arcs.clear()

    def _survivors(self) -> list[Hashable]:
        totals = self._totals
        if self.scorer is None:
            return sorted(totals, key=totals.__getitem__, reverse=True)[: self.size]
        arcs = self._best_arcs.values()  # in the order of `totals`
        with_bonus = [total + arc[2].bonus for total, arc in zip(totals.values(), arcs, strict=True)]
        keys = list(totals)
        survivors = [keys[place] for place in _best_places(with_bonus, self.size)]
        verdicts = [self._best_arcs[key][2] for key in survivors]
        if any(scored.bonus > scored.earned for scored in verdicts):
            # Paths that only begin like a hotword must not crowd out what was really said.
            earned = [total + arc[2].earned for total, arc in zip(totals.values(), arcs, strict=True)]
            others = [keys[place] for place in _best_places(earned, (self.size + 1) // 2)]
            survivors += [key for key in others if key not in survivors]
        return survivors

    def _path(self, key: Hashable) -> Path:
        _, before, scored, frame, token, log_probability, duration = self._best_arcs[key]
        total = self._totals[key]
        path = Path(before.key, before.context, before.history, scored, total, frame)
        path.predictor_state = before.predictor_state
        blank_total = self._blank_totals.get(key)
        if blank_total is not None:
            path.blank_share = math.exp(blank_total - total)
        if token == self.blank:
            path.predictor_out = before.predictor_out
            return path
        path.key = hash((before.key, token))
        path.context = (*before.context[1:], token)
        path.history = (Emission(token, before.frame, log_probability, duration), before.history)
        if frame == before.frame:
            path.tokens_in_frame = before.tokens_in_frame + 1
        return path


class CtcBeam(Beam):
    """CTC's prefix search: each frame has a blank, repeats the last token, or writes a new one."""

    def read(self, scores: Tensor) -> None:
        """Takes [frames, classes] of log-probabilities, on the host."""
        self.frames += len(scores)
        for choices in self.choices(scores):
            floor = self._floor(self.paths[0], choices)
            for path in self.paths:
                self._expand(path, choices, floor - path.scored.bonus)
            self._end_step()

    def _expand(self, path: Path, choices: Choices, floor: float) -> None:
        frame = path.frame + 1
        last = path.context[-1]
        for log_probability, token in choices:
            score = path.score + log_probability
            if token == self.blank:
                self._stay(path, score, frame, in_blank=True)
            elif score < floor:
                continue
            elif token != last:
                self._write(path, score, frame, token, log_probability, 1)
            else:  # only after a blank is it a second token
                self._stay(path, score + _log(1 - path.blank_share), frame)
                self._write(path, score + _log(path.blank_share), frame, token, log_probability, 1)


class GreedyCtcBeam(CtcBeam):
    """The likeliest alignment alone, with repeats merged and blanks removed. It takes no scorers."""

    def read(self, scores: Tensor) -> None:
        (path,) = self.paths
        best, classes = scores.max(-1)
        last = self.blank if path.blank_share else path.context[-1]
        for frame, (score, token) in enumerate(zip(best.tolist(), classes.tolist(), strict=True), self.frames):
            if token not in (last, self.blank):
                path.history = (Emission(token, frame, score), path.history)
            last = token
        self.frames += len(scores)
        path.context = (last,)
        path.score += best.sum().item()
        path.blank_share = float(last == self.blank)


class TransducerBeam(Beam):
    """A transducer's search. Each class comes with a duration, so paths wait at frames of their own.

    A transducer that writes one token a frame has only the duration 1, and a plain RNN-T only 0.
    """

    def __init__(
        self, blank: int, options: SearchOptions, context: int, most_tokens_a_frame: int, length: float = math.inf
    ) -> None:
        """`length` is the clip's number of frames, if that is known. Paths that jump past it then meet at its end."""
        super().__init__(blank, options, context)
        self.most_tokens_a_frame = most_tokens_a_frame
        self.length: Any = length
        self.durations_to_try = 2
        self.is_greedy = self.size == 1 and not self.scorer
        if self.is_greedy:
            self.classes_to_try = 1
            self.durations_to_try = 1

    def write_greedily(self, frame: int, token: int, log_probability: float, duration: int) -> int:
        """Takes the only path to this frame, where it writes a token. Returns the frame that it reads next."""
        (path,) = self.paths
        self.skip_greedily(frame, 0.0)
        path.history = (Emission(token, frame, log_probability, duration or 1), path.history)
        path.context = (*path.context[1:], token)
        path.predictor_out = None
        path.tokens_in_frame += 1
        if duration or path.tokens_in_frame >= self.most_tokens_a_frame:
            self.skip_greedily(frame + (duration or 1), 0.0)
        return path.frame

    def skip_greedily(self, frame: int, score: float) -> None:
        """Takes the only path to this frame, and adds to its score."""
        (path,) = self.paths
        if frame > path.frame:
            path.tokens_in_frame = 0
        path.frame = min(frame, self.length)
        path.score += score
        self.frame = path.frame

    def due(self) -> list[Path]:
        """The paths that are at the earliest frame, which are the ones that the next step extends."""
        return [path for path in self.paths if path.frame == self.frame]

    def step(self, classes: Iterator[Choices], durations: Iterator[Choices]) -> None:
        """Takes the next choices of a class and of a duration for each path that is due."""
        due = []
        for path in self.paths:
            if path.frame > self.frame:
                self._stay(path, path.score, path.frame)
            else:
                due.append(path)
        floor = None
        for path in due:
            choices = next(classes)
            if floor is None:
                floor = self._floor(path, choices)
            for duration_score, duration in next(durations):
                self._expand(path, choices, duration_score, duration, floor - path.scored.bonus)
        self._end_step()

    def _expand(self, path: Path, choices: Choices, duration_score: float, duration: int, floor: float) -> None:
        frames = duration or 1  # a blank always leaves its frame
        after_blank = min(path.frame + frames, self.length)
        after_token = after_blank
        if not duration and path.tokens_in_frame + 1 < self.most_tokens_a_frame:
            after_token = path.frame
        so_far = path.score + duration_score
        for log_probability, token in choices:
            score = so_far + log_probability
            if token == self.blank:
                self._stay(path, score, after_blank)
            elif score >= floor:
                self._write(path, score, after_token, token, log_probability, frames)


def _best_places(scores: list[float], count: int) -> list[int]:
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:count]


def _log(share: float) -> float:
    if share > 0:
        return math.log(share)
    return _IMPOSSIBLE


def _log_add(first: float, second: float) -> float:
    """The sum of two probabilities, all as logs."""
    if first < second:
        return second + math.log1p(math.exp(first - second))
    if second == _IMPOSSIBLE:
        return first
    return first + math.log1p(math.exp(second - first))
