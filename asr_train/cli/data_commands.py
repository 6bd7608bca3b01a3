"""The commands that look at data: `check`, `list` and `pack`; and the options that others share with them."""

import json
import sys
from argparse import Namespace
from dataclasses import fields

from asr_train.core.errors import duration
from asr_train.data.formats.source import ReadOptions
from asr_train.inference.config import DecodingConfig
from asr_train.inference.options import EACH_CHANNEL, DecodingOptions
from asr_train.tools import corpora


def check(options: Namespace) -> int:
    """Prints the flaws in data. The exit status is 1 if some utterance is unusable."""
    result = corpora.check(
        options.data, read_options(options), options.quick, options.model, options.trust_code, options.weights_from
    )
    if options.json:
        print(json.dumps(result.as_json(), ensure_ascii=False))
    else:
        print(result.describe())
    return int(result.has_unusable)


def list_utterances(options: Namespace) -> None:
    sys.stdout.writelines(corpora.list_utterances(options.data, read_options(options)))


def pack(options: Namespace) -> None:
    result = corpora.pack(options.data, options.out, read_options(options), options.shard_size, options.skip_unusable)
    print(f"{result.utterances} utterances, {duration(result.seconds)}, in {result.shards} shard(s): {options.out}")


def read_options(options: Namespace) -> ReadOptions:
    return ReadOptions(
        format=options.format,
        audio_root=options.audio_root,
        channel=None if options.channel == EACH_CHANNEL else options.channel,
        allow_commands=options.allow_commands,
        allow_remote=options.allow_remote,
        columns=options.columns,
        subset=options.subset,
        split=options.split,
    )


def decoding_options(options: Namespace) -> DecodingOptions:
    flags = {field.name: getattr(options, field.name, None) for field in fields(DecodingConfig)}
    flags["language"] = options.language
    given = {name: value for name, value in flags.items() if value is not None}
    return DecodingOptions(given, options.batch_seconds, options.workers, options.channel == EACH_CHANNEL)
