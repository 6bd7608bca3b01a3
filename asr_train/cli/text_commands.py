"""The commands on text and logs, which need no model: `score`, `ngram` and `report`."""

import json
from argparse import Namespace
from typing import Any

from asr_train.data.formats.source import ReadOptions
from asr_train.tools import texts


def score(options: Namespace) -> int:
    """Prints the scores. The exit status is 1 if some utterance has no hypothesis."""
    hypotheses = [options.hypotheses]
    if options.other:
        hypotheses.append(options.other)
    result = texts.score(
        options.reference,
        hypotheses,
        _text_options(options),
        scored_groups(options),
        options.hotwords,
        options.alignments,
    )
    if options.json:
        print_json(result.as_json())
    else:
        print(result.describe(options.by_speaker))
    return int(not result.is_complete)


def ngram(options: Namespace) -> None:
    sentences = texts.ngram(options.data, options.out, _text_options(options), options.order)
    print(f"A {options.order}-gram model of {sentences} sentences: {options.out}")


def report(options: Namespace) -> None:
    from asr_train.tools.report import report  # slow to import

    for path in report(options.runs, options.out, options.png, with_audio=not options.no_audio):
        print(path)


def scored_groups(options: Namespace) -> tuple[str, ...]:
    if options.json or options.by_speaker:
        return ("corpus", "speaker")
    return ("corpus",)


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def _text_options(options: Namespace) -> texts.TextOptions:
    reading = ReadOptions(columns=options.columns, subset=options.subset, split=options.split)
    return texts.TextOptions(options.normaliser, options.language, options.ids, reading)
