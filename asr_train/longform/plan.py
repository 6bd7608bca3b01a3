"""Plans an epoch of windows. A model that decodes a window at a time must be trained on such windows.

A "passage" is a run of utterances that follow each other in a recording, and is read as one piece of audio. An
"example" becomes one row of a batch. It has one "part", which is an utterance or a passage, or several parts that are
played in a row, or none if it is a window without speech. As in the plain plan, each utterance is used once an epoch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.core.windows import WindowRules
from asr_train.data.corpus import Corpus
from asr_train.data.sampling.plan import DRAW, Plan, PlanSettings, Pool, by_length, cut, draw_epoch, steps_of

LONGEST_GAP = 1.5 * SAMPLE_RATE  # within a passage; a longer one may hold speech that has no transcript
TOKENS_AROUND_A_SEGMENT = 3  # two timestamps and a space

# A window is filled with the start of the next part only if so much of it is free. More would teach it to stop early.
SHORTEST_TAIL = 0.2 * SAMPLE_RATE
LONGEST_TAIL = 8 * SAMPLE_RATE

# `count` is the number of rows in a passage, and `kind` and `speaker` are the index's.
PART = np.dtype([*DRAW.descr, ("count", np.uint16), ("tokens", np.int32), ("kind", np.uint32), ("speaker", np.int64)])
EXAMPLE = np.dtype(
    [
        ("first", np.int64),  # with `count`, selects its parts
        ("count", np.uint16),
        ("samples", np.uint32),
        ("tokens", np.int32),
        ("timed", np.bool_),
        ("prompted", np.bool_),
        ("tail", np.bool_),  # whether the window ends within the part after its own
    ]
)


class Passages(NamedTuple):
    """A corpus's passages, as arrays over the rows of its index. A row that follows no other starts a passage."""

    follows: np.ndarray  # whether it goes on from the row before
    counts: np.ndarray  # how many rows the passage that starts here has; 0 if none starts here
    samples: np.ndarray  # that passage's length
    tokens: np.ndarray  # and its tokens, with timestamps


class CorpusArrays(NamedTuple):
    """What the plan needs to know about one corpus."""

    pool: Pool  # of its passages
    passages: Passages
    columns: Mapping[str, np.ndarray]  # the index's
    tokens: np.ndarray  # [rows of the index]: each utterance's own, with its timestamps


@dataclass(frozen=True)
class WindowPlan(Plan):
    """A plan whose `draws` are of EXAMPLE."""

    parts: np.ndarray  # [parts] of PART


def passages_of(corpus: Corpus, tokens: np.ndarray, most_samples: float, most_tokens: int) -> Passages:
    """Groups the chosen rows into passages that fit in a window. `tokens` counts each row's, with its timestamps."""
    gaps = corpus.index.columns["gap"]
    kinds = corpus.index.columns["kind"]
    is_close = (gaps >= 0) & (gaps <= LONGEST_GAP)
    both_are_chosen = corpus.chosen & np.roll(corpus.chosen, 1)
    follows = is_close & both_are_chosen & (kinds == np.roll(kinds, 1))
    counts = corpus.chosen.astype(np.uint16)
    samples = corpus.index.samples.copy()
    tokens = tokens.copy()
    first = 0
    for row in np.flatnonzero(follows).tolist():
        if counts[row - 1]:
            first = row - 1
        joined_samples = int(samples[first]) + int(gaps[row]) + int(samples[row])
        joined_tokens = int(tokens[first] + tokens[row])
        if joined_samples <= most_samples and joined_tokens <= most_tokens:
            counts[first] += 1
            counts[row] = 0
            samples[first] = joined_samples
            tokens[first] = joined_tokens
    return Passages(follows, counts, samples, tokens)


def plan_windows(corpora: Sequence[CorpusArrays], settings: PlanSettings, rules: WindowRules, epoch: int) -> WindowPlan:
    seed = derive_seed(settings.seed, "windows", epoch)
    draws = draw_epoch([corpus.pool for corpus in corpora], settings, epoch)
    all_parts = []
    all_examples = []
    planned_parts = 0
    for number, start in enumerate(range(0, len(draws), settings.sort_pool)):
        group = draws[start : start + settings.sort_pool]
        own_seed = derive_seed(seed, number)
        is_joined = uniforms(derive_seed(own_seed, "joined"), len(group)) < rules.join_share
        joined = _parts(group[is_joined], corpora, settings, derive_seed(own_seed, "passages"), whole=True)
        single = _parts(group[~is_joined], corpora, settings, derive_seed(own_seed, "utterances"), whole=False)
        parts = np.concatenate([joined, single])
        examples = _examples(parts, len(joined), rules, own_seed)
        examples["first"] += planned_parts
        planned_parts += len(parts)
        all_parts.append(parts)
        jitter = uniforms(derive_seed(own_seed, "jitter"), len(examples))
        all_examples.append(by_length(examples, jitter, number))
    examples = np.concatenate(all_examples)
    starts = np.cumsum([0, *map(len, all_examples)])
    bounds = steps_of(examples, starts, settings, seed)
    return WindowPlan(examples, bounds, derive_seed(seed, "draws"), np.concatenate(all_parts))


def _parts(
    draws: np.ndarray, corpora: Sequence[CorpusArrays], settings: PlanSettings, seed: int, whole: bool
) -> np.ndarray:
    """The drawn passages, whole or as their utterances. Those that may share a window come together, by speaker."""
    found = []
    for number, corpus in enumerate(corpora):
        firsts = draws["row"][draws["corpus"] == number]
        parts = _whole_passages(corpus, firsts) if whole else _single_utterances(corpus, firsts)
        parts["corpus"] = number
        parts["kind"] = corpus.columns["kind"][parts["row"]]
        parts["speaker"] = corpus.columns["speaker"][parts["row"]]
        found.append(parts[np.lexsort((parts["speaker"], parts["kind"]))])
    parts = np.concatenate(found)
    speeds = np.array(settings.speeds)
    parts["speed"] = uniforms(seed, len(parts)) * len(speeds)
    parts["samples"] = np.rint(parts["samples"] / speeds[parts["speed"]])
    return parts


def _whole_passages(corpus: CorpusArrays, firsts: np.ndarray) -> np.ndarray:
    parts = np.zeros(len(firsts), PART)
    parts["row"] = firsts
    parts["count"] = corpus.passages.counts[firsts]
    parts["samples"] = corpus.passages.samples[firsts]
    parts["tokens"] = corpus.passages.tokens[firsts]
    return parts


def _single_utterances(corpus: CorpusArrays, firsts: np.ndarray) -> np.ndarray:
    counts = corpus.passages.counts[firsts].astype(np.int64)
    rows_before = counts.cumsum() - counts
    rows = np.repeat(firsts - rows_before, counts) + np.arange(counts.sum())
    parts = np.zeros(len(rows), PART)
    parts["row"] = rows
    parts["count"] = 1
    parts["samples"] = corpus.columns["samples"][rows]
    parts["tokens"] = corpus.tokens[rows]
    return parts


def _examples(parts: np.ndarray, joined: int, rules: WindowRules, seed: int) -> np.ndarray:
    """The examples for these parts. The first `joined` fill windows, and each of the others stands alone."""
    is_new_kind = np.r_[True, (np.diff(parts["corpus"]) != 0) | (np.diff(parts["kind"]) != 0), True]
    is_new_kind[joined:] = True
    # A part takes up the larger of its shares of a window's time and of its tokens.
    room = np.maximum(parts["samples"], np.ceil(parts["tokens"] / rules.tokens * rules.samples).astype(np.int64))
    kinds = pairwise(np.flatnonzero(is_new_kind[: joined + 1]))
    windows = [start + cut(room[start:end], rules.samples)[:, 0] for start, end in kinds]
    firsts = np.concatenate([*windows, np.arange(joined, len(parts))])

    examples = np.zeros(len(firsts), EXAMPLE)
    examples["first"] = firsts
    examples["count"] = np.diff(firsts, append=len(parts))
    examples["samples"] = np.add.reduceat(parts["samples"], firsts)
    examples["tokens"] = np.add.reduceat(parts["tokens"], firsts)
    timed, prompted, silent = uniforms(derive_seed(seed, "styles"), 3 * len(examples)).reshape(3, -1)
    examples["timed"] = (timed < rules.timestamp_share) & (examples["tokens"] <= rules.tokens)
    examples["prompted"] = prompted < rules.prompt_share

    # A window without speech copies the length and the style of another example, so that the two batch well.
    without_speech = examples[(silent < rules.no_speech_share) & (examples["samples"] <= rules.samples)]
    without_speech["count"] = 0
    without_speech["tokens"] = 0

    following = firsts + examples["count"]
    free = rules.samples - examples["samples"].astype(np.int64)
    overflows = ~is_new_kind[following] & (np.append(parts["samples"], 0)[following] > free)
    has_room = (free >= SHORTEST_TAIL) & (free <= LONGEST_TAIL) & (examples["tokens"] < rules.tokens)
    examples["tail"] = examples["timed"] & overflows & has_room
    examples["samples"][examples["tail"]] = rules.samples
    return np.concatenate([examples, without_speech])
