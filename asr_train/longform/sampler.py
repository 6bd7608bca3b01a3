"""Turns a plan of windows into what one rank must load."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from asr_train.core.batch import Row, TimedTokens, Window
from asr_train.core.problems import Problem
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.data.breaks import BREAK, SHORTEST_SEGMENT, segments_between
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.passages import TOKENS_AROUND_A_SEGMENT, passages_of
from asr_train.data.sampling.plan import Plan, Pool, quotas
from asr_train.data.sampling.requests import Clip
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import ClipRules, TextEncoder
from asr_train.data.window_plan import CorpusArrays, WindowPlan, WindowRules, plan_windows


class WindowSampler(Sampler):
    def __init__(
        self,
        corpora: Sequence[Corpus],
        config: DataConfig,
        seed: int,
        text_encoder: TextEncoder,
        rules: ClipRules,
        windows: WindowRules,
    ) -> None:
        super().__init__(corpora, config, seed, text_encoder, rules)
        longest = windows.samples * min(config.augment.speeds) - 1  # so that it fits at every speed
        split_samples = (windows.split_seconds or np.inf) * SAMPLE_RATE
        self.to_split = [  # masks, without the rows that have no room for timestamps
            corpus.chosen
            & (corpus.index.samples > split_samples)
            & (own["tokens"] + TOKENS_AROUND_A_SEGMENT <= windows.tokens)
            for corpus, own in zip(corpora, self.targets, strict=True)
        ]
        self.breaks = [np.zeros(0, BREAK) for _ in corpora]  # by row; they are found later, and change no plan
        tokens = [
            targets["tokens"] + is_long * _room_for_breaks(corpus)
            for corpus, targets, is_long in zip(corpora, self.targets, self.to_split, strict=True)
        ]
        self.passages = [passages_of(*each, longest, windows.tokens) for each in zip(corpora, tokens, strict=True)]
        firsts = [np.flatnonzero(each.counts).astype(np.int32) for each in self.passages]
        counts = quotas(list(map(len, firsts)), [corpus.seconds for corpus in corpora], self.shares)
        materials = []
        for corpus, passages, own, rows, quota in zip(corpora, self.passages, tokens, firsts, counts, strict=True):
            columns = corpus.index.columns
            pool = Pool(rows, passages.samples, columns["shard"], quota)
            materials.append(CorpusArrays(pool, passages, columns, own + TOKENS_AROUND_A_SEGMENT))
        settings = self.settings
        self.plan = lru_cache(maxsize=1)(lambda epoch: plan_windows(materials, settings, windows, epoch))

    def split_within(self, steps: int | None) -> list[np.ndarray]:
        """`to_split`, but for a run that ends in its first epoch only the rows that it shows with timestamps."""
        plan = self.plan(0)
        assert isinstance(plan, WindowPlan)
        if steps is None or steps > len(plan):
            return self.to_split
        shown = [np.zeros_like(mask) for mask in self.to_split]
        for draw in (draw for step in range(steps) for draw in plan.step(step)[0] if draw["timed"]):
            first = int(draw["first"])
            for part in plan.parts[first : first + int(draw["count"])]:
                shown[part["corpus"]][part["row"] : part["row"] + part["count"]] = True
            if draw["prompted"]:
                shown[plan.parts[first]["corpus"]][self._prompt_rows(plan, first, int(draw["samples"]))] = True
        return [mask & each for mask, each in zip(self.to_split, shown, strict=True)]

    def _clip(self, plan: Plan, draw: np.void, seed: int) -> Clip | Problem:
        assert isinstance(plan, WindowPlan)
        first = int(draw["first"])
        count = int(draw["count"])
        samples = int(draw["samples"])
        head = plan.parts[first]
        if count == 1 == head["count"] and (problem := self._misfit(head)):
            return problem
        parts = tuple(map(self._part, plan.parts[first : first + count]))
        tail = self._part(plan.parts[first + count]) if draw["tail"] else None
        window = Window(bool(draw["timed"]), earlier=self._earlier(plan, first, samples) if draw["prompted"] else ())
        corpus = int(head["corpus"])
        tokens = [token for part in parts for token in part.row.tokens]
        utterance = self.corpora[corpus].index[int(head["row"])]
        return Clip(Row(utterance, samples, tokens, seed=seed, corpus=corpus, window=window), parts=parts, tail=tail)

    def _part(self, part: np.void) -> Clip:
        """A passage, with the times of its segments at its speed."""
        index = self.corpora[part["corpus"]].index
        first = int(part["row"])
        utterances = [index[row] for row in range(first, first + int(part["count"]))]
        whole = utterances[0]
        samples = int(part["samples"])
        speed = self.settings.speeds[part["speed"]]
        segments = []
        for row, each in enumerate(utterances, first):
            segments += self._segments(int(part["corpus"]), row, each, each.audio.start - whole.audio.start, speed)
        if len(utterances) > 1:
            seconds = int(self.passages[part["corpus"]].samples[first]) / SAMPLE_RATE
            whole = whole._replace(audio=whole.audio._replace(duration=seconds))
        window = Window(segments=segments, ids=[each.id for each in utterances], samples=samples)
        return Clip(Row(whole, samples, [token for each in segments for token in each.tokens], window=window), speed)

    def _segments(self, corpus: int, row: int, utterance: Utterance, offset: float, speed: float) -> list[TimedTokens]:
        """Of an utterance that starts `offset` seconds into the audio that is played."""
        breaks = self.breaks[corpus]
        seconds = int(self.corpora[corpus].index.samples[row]) / SAMPLE_RATE
        own = breaks[bisect_left(breaks["row"], row) : bisect_right(breaks["row"], row)]
        tokens = self.text_encoder.encode_following(utterance.text, utterance.language)
        return [
            TimedTokens((offset + start) / speed, (offset + (end or start)) / speed, part)
            for start, end, part in segments_between(own, tokens, seconds)
        ]

    def _earlier(self, plan: WindowPlan, first: int, samples: int) -> list[TimedTokens]:
        """The text before a part, timed as if it had been a window."""
        corpus = int(plan.parts[first]["corpus"])
        rows = self._prompt_rows(plan, first, samples)
        index = self.corpora[corpus].index
        starts = zip(rows, [0.0, *(index.samples[rows].cumsum() / SAMPLE_RATE).tolist()], strict=False)
        return [each for row, start in starts for each in self._segments(corpus, row, index[row], start, 1.0)]

    def _prompt_rows(self, plan: WindowPlan, first: int, samples: int) -> list[int]:
        """Those of about `samples` of audio before a part."""
        index = self.corpora[plan.parts[first]["corpus"]].index
        rows: list[int] = []
        for row in self._rows_before(plan, first):
            rows.insert(0, row)
            if index.samples[rows].sum() >= samples:
                break
        return rows

    def _rows_before(self, plan: WindowPlan, first: int) -> Iterator[int]:
        """Latest first: what was said before in the recording, or else the parts of its kind before it in the plan."""
        head = plan.parts[first]
        follows = self.passages[head["corpus"]].follows
        row = int(head["row"])
        if follows[row]:
            while follows[row]:
                yield (row := row - 1)
            return
        for part in plan.parts[:first][::-1]:
            if (part["corpus"], part["kind"]) != (head["corpus"], head["kind"]) or part["row"] == row:
                return
            yield from reversed(range(int(part["row"]), int(part["row"]) + int(part["count"])))

    def _first_utterances(self, plan: Plan, draws: np.ndarray) -> np.ndarray:
        assert isinstance(plan, WindowPlan)
        return np.asarray(plan.parts[draws["first"]])

    def _costs(self, draws: np.ndarray) -> np.ndarray:
        return self.rules.training_cost(draws["samples"].astype(np.int64), draws["tokens"].astype(np.int64))


def _room_for_breaks(corpus: Corpus) -> np.ndarray:
    """[rows]: two timestamps for each break that an utterance could have."""
    return 2 * (corpus.index.samples / (SHORTEST_SEGMENT * SAMPLE_RATE) - 1).astype(np.int32)
