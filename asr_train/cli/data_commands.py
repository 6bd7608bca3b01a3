"""The commands that look at data: `check`, `list` and `pack`."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from asr_train.cli.inputs import open_corpus
from asr_train.core.errors import UserError, counted, duration, some
from asr_train.core.problems import Problem, Reason
from asr_train.data.corpus import Corpus, by_reason, long_recordings, shared_between, warn_of
from asr_train.data.formats.source import Durations
from asr_train.data.index.inspection import histogram, listen
from asr_train.data.listing import manifest_lines
from asr_train.data.packing import pack_corpus
from asr_train.data.targets import TextEncoder, target_problems
from asr_train.storage.outputs import Outputs

_SHOWN_PER_REASON = 20


def check(options: Namespace) -> int:
    """The exit status is 1 if some utterance is unusable."""
    if options.model:
        from asr_train.checkpoint.layout import find_model  # these need torch
        from asr_train.models.store.loading import open_model

        model, metadata = open_model(find_model(options.model), options.trust_code, moved=options.weights_from)
    durations: Durations = "auto" if options.quick else "measured"
    corpora = [open_corpus(path, options, rebuild=True, durations=durations) for path in dict.fromkeys(options.data)]
    summaries = []
    problems = {}
    for corpus in corpora:
        found = list(corpus.index.problems())
        if not options.quick:
            found += listen(corpus.index)
        if options.model:
            found += target_problems(corpus.index, TextEncoder.of(metadata.text, model), model)
        refused = {row for row, problem in found if problem.reason is Reason.DOES_NOT_FIT}
        found += [(row, problem) for row, problem in long_recordings(corpus.index) if row not in refused]
        summaries.append(_summary(_without(corpus, [row for row, problem in found if problem.unusable])))
        problems[corpus.name] = [problem for _, problem in sorted(found)]
    for first, second in combinations(corpora, 2):
        problems[second.name] += shared_between(first, second)
    if options.json:
        listed = [
            each.as_row() | {"unusable": each.unusable, "set": name}
            for name, found in problems.items()
            for each in found
        ]
        totals = {key: sum(summary[key] for summary in summaries) for key in ("utterances", "seconds")}
        print(json.dumps({**totals, "sets": summaries, "problems": listed}, ensure_ascii=False))
    else:
        print("\n\n".join(_describe(summary, problems[summary["set"]]) for summary in summaries))
    return int(any(problem.unusable for found in problems.values() for problem in found))


def list_utterances(options: Namespace) -> None:
    corpus = open_corpus(options.data, options, durations="auto")
    sys.stdout.writelines(manifest_lines(corpus))
    warn_of(corpus.name, [problem for _, problem in corpus.index.problems()], "listed despite ")


def pack(options: Namespace) -> None:
    out = Outputs([options.data]).folder(options.out)
    corpus = open_corpus(options.data, options)
    unusable = {
        row: each for row, each in corpus.index.problems() if each.unusable and each.reason is not Reason.NO_TRANSCRIPT
    }
    if unusable and (not options.skip_unusable or len(unusable) == len(corpus)):
        named = some([f"{problem.id} ({problem.reason})" for problem in unusable.values()])
        raise UserError(f"{len(unusable)} utterances are unusable: {named}. Mend them, or pass --skip-unusable.")
    warn_of(corpus.name, unusable.values(), "left out for ")
    corpus = _without(corpus, list(unusable))
    shards = pack_corpus(corpus, out, options.shard_size)
    print(f"{len(corpus)} utterances, {duration(corpus.seconds)}, in {shards} shard(s): {options.out}")


def _without(corpus: Corpus, rows: list[int]) -> Corpus:
    chosen = corpus.chosen.copy()
    chosen[rows] = False
    return replace(corpus, chosen=chosen)


def _summary(corpus: Corpus) -> dict[str, Any]:
    return {
        "set": corpus.name,
        "utterances": len(corpus),
        "unusable": len(corpus.index) - len(corpus),
        "seconds": corpus.seconds,
        "speakers": int(np.count_nonzero(np.unique(corpus.index.columns["speaker"][corpus.chosen]))),
        "durations": histogram(corpus.index.samples[corpus.chosen]),
    }


def _describe(summary: dict[str, Any], problems: list[Problem]) -> str:
    speakers = f"{summary['speakers']} speakers" if summary["speakers"] else "speakers not given"
    counts = f"{counted(summary['utterances'], 'usable utterance')}, {summary['unusable']} unusable"
    lines = [summary["set"], f"  {counts}, {duration(summary['seconds'])}, {speakers}"]
    tallest = max(summary["durations"].values(), default=1)
    for label, count in summary["durations"].items():
        lines.append(f"  {label:>12} {count:>8} {'#' * -(-40 * count // tallest)}".rstrip())
    for reason, group in sorted(by_reason(problems).items(), key=lambda item: not item[1][0].unusable):
        lines.append(f"  {'Unusable' if group[0].unusable else 'Warning'}: {reason} ({len(group)})")
        lines += [f"    {each.id}  {each.detail}".rstrip() for each in group[:_SHOWN_PER_REASON]]
        if len(group) > _SHOWN_PER_REASON:
            lines.append(f"    and {len(group) - _SHOWN_PER_REASON} more, which --json names")
    return "\n".join(lines if problems else [*lines, "  No problems found."])
