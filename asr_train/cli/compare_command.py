"""The command `compare`, which does not wait for torch if it has nothing to decode."""

from argparse import Namespace

from asr_train.cli.data_commands import decoding_options, read_options
from asr_train.cli.text_commands import print_json
from asr_train.core.terminal import as_text
from asr_train.inference.options import ModelChoice
from asr_train.tools import compare as comparing


def compare(options: Namespace) -> int:
    """Prints the comparison. The exit status is 1 if it is incomplete, or a requirement is not met."""
    questions = comparing.Questions(
        normaliser=options.normaliser,
        by=options.by,
        by_speaker=options.json,
        glossary=options.glossary,
        require=options.require,
        page=options.page,
        with_audio=not options.no_audio,
    )
    comparison = comparing.compare(
        options.models,
        {path: path for path in options.on},
        ModelChoice("", options.trust_code, options.weights_from, options.device, options.precision),
        read_options(options),
        decoding_options(options),
        questions,
        options.fresh,
    )
    if options.json:
        print_json(comparison.as_json())
    else:
        print(as_text(comparison.summary()))
    return int(not comparison.has_passed)
