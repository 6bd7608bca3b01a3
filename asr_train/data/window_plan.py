"""Plans an epoch for a model that decodes long audio a window at a time, and so must be trained on such windows.

An "example" becomes one row of a batch. It has one "part", which is an utterance, or several that are played in a
row, or none if it is a window without speech. As in the plain plan, each utterance is used once in an epoch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.passages import Passages
from asr_train.data.sampling.plan import DRAW, Plan, PlanSettings, Pool, by_length, cut, draw_epoch, steps_of

# A window is filled with the start of the next part only if so much of it is free. More would teach it to stop early.
SHORTEST_TAIL = 0.2 * SAMPLE_RATE
LONGEST_TAIL = 8 * SAMPLE_RATE

# `count` is the number of rows in a passage, and `kind` and `speaker` are the index's.
PART = np.dtype([*DRAW.descr, ("count", np.uint16), ("tokens", np.int32), ("kind", np.uint32), ("speaker", np.int64)])
# `first` and `count` select parts. With `tail`, the window ends within the part after those.
EXAMPLE = np.dtype(
    [
        *(("first", np.int64), ("count", np.uint16), ("samples", np.uint32), ("tokens", np.int32)),
        *(("timed", np.bool_), ("prompted", np.bool_), ("tail", np.bool_)),
    ]
)


class WindowRules(NamedTuple):
    samples: int  # in a window
    tokens: int  # the most that its target may have
    join_share: float  # of the audio; the others are of the examples
    timestamp_share: float
    prompt_share: float
    no_speech_share: float
    split_seconds: float | None = None  # a longer utterance is taught as several segments


class CorpusArrays(NamedTuple):
    """What the plan needs to know about one corpus."""

    pool: Pool  # of its passages
    passages: Passages
    columns: Mapping[str, np.ndarray]  # the index's
    tokens: np.ndarray  # [rows of the index]: each utterance's own, with its timestamps


@dataclass(frozen=True)
class WindowPlan(Plan):
    """Its `draws` are of EXAMPLE."""

    parts: np.ndarray  # [parts] of PART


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
        all_examples.append(by_length(examples, uniforms(derive_seed(own_seed, "jitter"), len(examples)), number))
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
        rows = draws["row"][draws["corpus"] == number]
        counts = corpus.passages.counts[rows].astype(np.int64)
        if not whole:
            rows = np.repeat(rows - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        parts = np.zeros(len(rows), PART)
        parts["corpus"] = number
        parts["row"] = rows
        parts["count"] = counts if whole else 1
        parts["samples"] = (corpus.passages.samples if whole else corpus.columns["samples"])[rows]
        parts["tokens"] = (corpus.passages.tokens if whole else corpus.tokens)[rows]
        parts["kind"] = corpus.columns["kind"][rows]
        parts["speaker"] = corpus.columns["speaker"][rows]
        found.append(parts[np.lexsort((parts["speaker"], parts["kind"]))])
    parts = np.concatenate(found)
    speeds = np.array(settings.speeds)
    parts["speed"] = uniforms(seed, len(parts)) * len(speeds)
    parts["samples"] = np.rint(parts["samples"] / speeds[parts["speed"]])
    return parts


def _examples(parts: np.ndarray, joined: int, rules: WindowRules, seed: int) -> np.ndarray:
    """The first `joined` parts fill windows, and each of the others is an example of its own."""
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
    for field in ("samples", "tokens"):
        examples[field] = np.add.reduceat(parts[field], firsts)
    timed, prompted, silent = uniforms(derive_seed(seed, "styles"), 3 * len(examples)).reshape(3, -1)
    examples["timed"] = (timed < rules.timestamp_share) & (examples["tokens"] <= rules.tokens)
    examples["prompted"] = prompted < rules.prompt_share

    # A window without speech copies the length and the style of another example, so that the two batch well.
    without_speech = examples[(silent < rules.no_speech_share) & (examples["samples"] <= rules.samples)]
    without_speech["count"] = without_speech["tokens"] = 0

    following = firsts + examples["count"]
    free = rules.samples - examples["samples"].astype(np.int64)
    overflows = ~is_new_kind[following] & (np.append(parts["samples"], 0)[following] > free)
    has_room = (free >= SHORTEST_TAIL) & (free <= LONGEST_TAIL) & (examples["tokens"] < rules.tokens)
    examples["tail"] = examples["timed"] & overflows & has_room
    examples["samples"][examples["tail"]] = rules.samples
    return np.concatenate([examples, without_speech])
