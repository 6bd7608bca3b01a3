"""The commands that make a model from others: `average` and `export`."""

from argparse import Namespace

from asr_train.export.formats import ExportOptions
from asr_train.tools import models


def average(options: Namespace) -> None:
    steps = models.average(options.run_folder, options.out, options.best, options.last, options.steps)
    print(f"Averaged {len(steps)} checkpoint(s), of steps {steps}: {options.out}")


def export(options: Namespace) -> None:
    chosen = ExportOptions(options.adapter, options.chunk_ms, options.int8, options.check_on)
    result = models.export(options.model, options.out, options.format, chosen, options.trust_code, options.weights_from)
    print(result.summary)
