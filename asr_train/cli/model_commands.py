"""The commands that open a model: `transcribe`, `evaluate`, `adapt`, `align`, `audit`, `average` and `export`."""

import logging
import sys
from argparse import Namespace

from asr_train.cli import live
from asr_train.cli.data_commands import decoding_options, read_options
from asr_train.cli.process import keep_freed_memory, relaunch
from asr_train.cli.text_commands import print_json, scored_groups
from asr_train.core.errors import UserError
from asr_train.engine.config import EngineConfig
from asr_train.engine.launch import processes_to_launch, wants_cpu
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.export.formats import ExportOptions
from asr_train.inference.corpus import open_stream
from asr_train.inference.cutting import Limits
from asr_train.inference.options import ModelChoice
from asr_train.inference.transcribing import choose_device, open_for_decoding
from asr_train.scoring import results
from asr_train.tools import adapt as adapting
from asr_train.tools import alignment, decoding, models
from asr_train.tools.audit import audit as audit_corpus

logger = logging.getLogger(__name__)


def transcribe(options: Namespace) -> int:
    """Prints transcripts, or makes subtitles. The exit status is 1 if some audio could not be read."""
    if live.STANDARD_INPUT in options.data:
        _transcribe_standard_input(options)
        return 0
    if options.sample_rate:
        raise UserError("--sample-rate is for raw audio on standard input (-). A file says its own.")
    if options.nbest and not options.json:
        raise UserError("--nbest needs --json, since a plain line holds one transcript.")
    if options.output_format or options.output_dir:
        return _make_subtitles(options)
    corpora = decoding.transcribe(
        model_choice(options),
        options.data,
        read_options(options),
        decoding_options(options),
        detailed=options.json,
        nbest=options.nbest,
    )
    status = 0
    for corpus in corpora:
        if options.json:
            for row in corpus.json_rows(options.nbest):
                print_json(row)
        else:
            sys.stdout.writelines(corpus.lines())
        if not corpus.is_complete:
            status = 1
    return status


def _transcribe_standard_input(options: Namespace) -> None:
    live.require_only_the_stream(options)
    opened = open_for_decoding(model_choice(options))
    transcriber = opened.stream_transcriber(decoding_options(options).settings)
    live.print_live(open_stream(transcriber, opened.forward), options.sample_rate, options.json)


def _make_subtitles(options: Namespace) -> int:
    if not options.output_format or options.json:
        raise UserError("Subtitles need --output-format srt or vtt, and no --json.")
    result = decoding.make_subtitles(
        model_choice(options),
        options.data,
        read_options(options),
        decoding_options(options),
        options.output_format,
        options.output_dir,
    )
    sys.stdout.write(result.text)
    return int(not result.is_complete)


def evaluate(options: Namespace) -> int:
    """Prints the scores. The exit status is 1 if some audio could not be read."""
    settings = decoding_options(options)
    outputs = decoding.EvaluationOutputs(options.hypotheses, options.alignments, options.save_decoding)
    processes = processes_to_launch(options.processes or 1, options.device)
    if processes > 1:
        decoding.check_evaluation(options.model, options.data, settings, outputs)  # so that a mistake is said once
        relaunch(options.arguments, processes)
    ranks = None
    if options.launched:
        ranks = Ranks(wants_cpu(EngineConfig(device=options.device)))
    result = decoding.evaluate(
        model_choice(options, ranks),
        options.data,
        read_options(options),
        settings,
        outputs,
        options.normaliser,
        scored_groups(options),
        ranks,
        options.by,
    )
    if ranks:
        close_process_group()
        if not ranks.is_main:
            return 0  # a launcher would stop the main rank, which has yet to print, on any other status
    if options.json:
        print_json(result)
    else:
        print(results.describe(result, options.by_speaker))
    return int(not result["complete"])


def adapt(options: Namespace) -> None:
    sources = adapting.Sources(options.text, options.glossary, options.valid)
    model = model_choice(options)
    result = adapting.adapt(model, options.out, sources, read_options(options), options.language, options.normaliser)
    if options.json:
        print_json(result)
    else:
        print(adapting.describe(result))


def align(options: Namespace) -> int:
    """Writes the cuts, and prints what is left out. The exit status is 1 if some recording gave no cut."""
    limits = Limits(options.max_seconds, options.min_confidence)
    result = alignment.align(
        model_choice(options), options.data, options.out, read_options(options), decoding_options(options), limits
    )
    for omission in result.left_out:
        if options.json:
            print_json(omission._asdict())
        else:
            print(omission.describe())
    logger.info("%s", result.summary)
    return int(not result.is_complete)


def audit(options: Namespace) -> int:
    """Prints the transcripts, worst first. The exit status is 1 if some utterance could not be judged."""
    result = audit_corpus(
        model_choice(options),
        options.data,
        read_options(options),
        decoding_options(options),
        options.max_score,
        options.page,
        options.clean,
    )
    for entry in result.ranked:
        print_json(entry._asdict())
    logger.info("%s", result.summary)
    return int(not result.is_complete)


def model_choice(options: Namespace, ranks: Ranks | None = None) -> ModelChoice:
    """Chooses the model's device, and sets the process's allocator for it."""
    device = ranks.device if ranks else choose_device(options.device)
    if device.type == "cpu":
        keep_freed_memory()
    return ModelChoice(options.model, options.trust_code, options.weights_from, str(device), options.precision)


def average(options: Namespace) -> None:
    steps = models.average(options.run_folder, options.out, options.best, options.last, options.steps)
    print(f"Averaged {len(steps)} checkpoint(s), of steps {steps}: {options.out}")


def export(options: Namespace) -> None:
    chosen = ExportOptions(
        options.adapter,
        options.chunk_ms,
        options.int8,
        options.check_on,
        options.method,
        options.lm,
        options.hotwords,
        options.language,
    )
    result = models.export(options.model, options.out, options.format, chosen, options.trust_code, options.weights_from)
    print(result.summary)
