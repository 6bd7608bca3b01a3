"""A manifest as the readers and `asr-train list` see it."""

import json

from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from tests.support.harness import command


def read(path, **options):
    return list(read_utterances(str(path), ReadOptions(**options)))


def listed(path, *options):
    return [json.loads(line) for line in command("list", path, *options).succeeded().out.splitlines()]
