"""Turns a plan of windows into what one rank must load."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from asr_train.core.batch import Row
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.core.windows import TimedTokens, WindowRules, WindowTranscript
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.sampling.plan import Plan, Pool, quotas
from asr_train.data.sampling.requests import ClipRequest
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import ClipRules, TextEncoder
from asr_train.longform.joining import window_request
from asr_train.longform.pauses import SHORTEST_SEGMENT
from asr_train.longform.plan import TOKENS_AROUND_A_SEGMENT, CorpusArrays, WindowPlan, passages_of, plan_windows
from asr_train.models.contract import Recogniser

logger = logging.getLogger(__name__)

# In the utterance at `row`, the segment before `token` ends at `end`, and the next one starts at `start` seconds.
BREAK = np.dtype([("row", np.int64), ("token", np.int32), ("end", np.float32), ("start", np.float32)])


def create_sampler(
    corpora: Sequence[Corpus],
    config: DataConfig,
    seed: int,
    text_encoder: TextEncoder,
    model: Recogniser,
    repeats: int = 1,
    single_clips: bool = False,
) -> Sampler:
    """A sampler of windows if the model reads them, and else of clips. An objective may insist on `single_clips`."""
    windows = model.window_rules()
    if windows and not single_clips:
        return WindowSampler(corpora, config, seed, text_encoder, model, windows)
    if windows:
        logger.info("This objective trains on single clips, without timestamps or prompts.")
    return Sampler(corpora, config, seed, text_encoder, model, repeats)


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
        longest = windows.samples * min(config.augment.speeds) - 1  # so that a passage fits at every speed
        split_samples = (windows.split_seconds or np.inf) * SAMPLE_RATE
        self.to_split = []  # for each corpus, a mask of the long utterances that have room for timestamps
        self.passages = []
        token_counts = []
        for corpus, targets in zip(corpora, self.targets, strict=True):
            tokens = targets["tokens"] + TOKENS_AROUND_A_SEGMENT
            to_split = corpus.chosen & (corpus.index.samples > split_samples) & (tokens <= windows.tokens)
            tokens = tokens + to_split * _room_for_breaks(corpus)
            self.to_split.append(to_split)
            self.passages.append(passages_of(corpus, tokens, longest, windows.tokens))
            token_counts.append(tokens)
        self.breaks = [np.zeros(0, BREAK) for _ in corpora]  # sorted by row; they are found later, and change no plan
        self.plan = lru_cache(maxsize=1)(partial(plan_windows, self._arrays(token_counts), self.settings, windows))

    def split_within(self, steps: int | None) -> list[np.ndarray]:
        """The masks of `to_split`. A run that ends in its first epoch needs only the rows that it shows timed."""
        plan = self.plan(0)
        assert isinstance(plan, WindowPlan)
        if steps is None or steps > len(plan):
            return self.to_split
        shown = [np.zeros_like(mask) for mask in self.to_split]
        for step in range(steps):
            examples, _ = plan.step(step)
            for example in examples[examples["timed"]]:
                first = int(example["first"])
                for part in plan.parts[first : first + int(example["count"])]:
                    shown[part["corpus"]][part["row"] : part["row"] + part["count"]] = True
                if example["prompted"]:
                    rows = self._prompt_rows(plan, first, int(example["samples"]))
                    shown[plan.parts[first]["corpus"]][rows] = True
        return [mask & is_shown for mask, is_shown in zip(self.to_split, shown, strict=True)]

    def _arrays(self, token_counts: list[np.ndarray]) -> list[CorpusArrays]:
        firsts = [np.flatnonzero(passages.counts).astype(np.int32) for passages in self.passages]
        seconds = [corpus.seconds for corpus in self.corpora]
        arrays = []
        counts = [len(rows) for rows in firsts]
        for number, quota in enumerate(quotas(counts, seconds, self.shares, self.epoch_seconds)):
            passages = self.passages[number]
            columns = self.corpora[number].index.columns
            pool = Pool(firsts[number], passages.samples, columns["shard"], quota)
            arrays.append(CorpusArrays(pool, passages, columns, token_counts[number]))
        return arrays

    def _clip(self, plan: Plan, draw: np.void, seed: int) -> ClipRequest:
        assert isinstance(plan, WindowPlan)
        first = int(draw["first"])
        count = int(draw["count"])
        samples = int(draw["samples"])
        head = plan.parts[first]
        parts = [self._part(part) for part in plan.parts[first : first + count]]
        if count == 1 and not draw["tail"]:
            samples = parts[0].row.samples  # which may be played at another speed than was drawn
        tail = self._part(plan.parts[first + count]) if draw["tail"] else None
        window = WindowTranscript(timed=bool(draw["timed"]))
        if draw["prompted"]:
            window = window._replace(earlier=self._earlier(plan, first, samples))
        corpus = int(head["corpus"])
        tokens = [token for part in parts for token in part.row.tokens]
        utterance = self.corpora[corpus].index[int(head["row"])]
        return window_request(Row(utterance, samples, tokens, seed=seed, corpus=corpus, window=window), parts, tail)

    def _part(self, part: np.void) -> ClipRequest:
        """The request for a passage, with the times of its segments at its speed."""
        corpus = int(part["corpus"])
        first = int(part["row"])
        samples = int(part["samples"])
        speed = self.settings.speeds[part["speed"]]
        if part["count"] == 1:
            speed, samples = self._as_played(part)
        utterances = [self.corpora[corpus].index[row] for row in range(first, first + int(part["count"]))]
        whole = utterances[0]
        segments = []
        for row, utterance in enumerate(utterances, first):
            segments += self._segments(corpus, row, utterance, utterance.audio.start - whole.audio.start, speed)
        if len(utterances) > 1:
            seconds = int(self.passages[corpus].samples[first]) / SAMPLE_RATE
            whole = whole._replace(audio=whole.audio._replace(duration=seconds))
        window = WindowTranscript(segments=segments, ids=[each.id for each in utterances], samples=samples)
        tokens = [token for segment in segments for token in segment.tokens]
        return ClipRequest(Row(whole, samples, tokens, window=window), speed)

    def _segments(self, corpus: int, row: int, utterance: Utterance, offset: float, speed: float) -> list[TimedTokens]:
        """The segments between an utterance's breaks. It starts `offset` seconds into the audio that is played."""
        rows = self.breaks[corpus]["row"]
        breaks = self.breaks[corpus][bisect_left(rows, row) : bisect_right(rows, row)]
        seconds = int(self.corpora[corpus].index.samples[row]) / SAMPLE_RATE
        tokens = self.text_encoder.encode_following(utterance.text, utterance.language)
        starts = [0.0, *breaks["start"].tolist()]
        ends = [*breaks["end"].tolist(), seconds]
        edges = [0, *breaks["token"].tolist(), len(tokens)]
        segments = []
        for start, end, first, last in zip(starts, ends, edges, edges[1:], strict=False):
            if first < last:
                segments.append(TimedTokens((offset + start) / speed, (offset + end) / speed, tokens[first:last]))
        return segments

    def _earlier(self, plan: WindowPlan, first: int, samples: int) -> list[TimedTokens]:
        """The text before a part, timed as if it had been a window."""
        corpus = int(plan.parts[first]["corpus"])
        index = self.corpora[corpus].index
        segments = []
        offset = 0
        for row in self._prompt_rows(plan, first, samples):
            segments += self._segments(corpus, row, index[row], offset / SAMPLE_RATE, 1.0)
            offset += int(index.samples[row])
        return segments

    def _prompt_rows(self, plan: WindowPlan, first: int, samples: int) -> list[int]:
        """The rows of about `samples` of audio before a part."""
        index = self.corpora[plan.parts[first]["corpus"]].index
        rows: list[int] = []
        for row in self._rows_before(plan, first):
            rows.insert(0, row)
            if index.samples[rows].sum() >= samples:
                break
        return rows

    def _rows_before(self, plan: WindowPlan, first: int) -> Iterator[int]:
        """The rows before a part in its recording, latest first; or else those of its kind before it in the plan."""
        head = plan.parts[first]
        follows = self.passages[head["corpus"]].follows
        row = int(head["row"])
        if follows[row]:
            while follows[row]:
                row -= 1
                yield row
            return
        for part in plan.parts[:first][::-1]:
            if part["corpus"] != head["corpus"] or part["kind"] != head["kind"] or part["row"] == row:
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
