"""The commands on text alone, `score` and `ngram`. They import no torch."""

import json
import logging
from argparse import Namespace

from asr_train.core.errors import UserError, some
from asr_train.core.outputs import OutputFile, Outputs
from asr_train.data.transcripts import paired, read_transcripts
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.text.ngram import ARPA, arpa_lines
from asr_train.text.normalise import NAMED, mixed_units

logger = logging.getLogger(__name__)


def score(options: Namespace) -> None:
    outputs = Outputs([options.reference, options.hypotheses, options.other])
    alignments = None if options.alignments is None else outputs.file(options.alignments, results.ALIGNMENTS)
    references = read_transcripts(options.reference)
    if not references:
        raise UserError(f"{options.reference} holds no utterances.")
    if untold := [key for key, each in references.items() if each.text is None]:
        raise UserError(f"{options.reference} has no transcript for {some(untold)}. Add them.")
    systems, scored = [], []
    for path in filter(None, (options.hypotheses, options.other)):
        heard = {key: each.text for key, each in read_transcripts(path).items() if each.text is not None}
        extra = [key for key in heard if key not in references]
        if extra and len(extra) == len(heard):
            raise UserError(f"No ID of {path} ({some(extra, 3)}) is in {options.reference} ({some([*references], 3)}).")
        systems.append(paired(references, heard, NAMED[options.normaliser]))
        scored.append(results.score(systems[-1], options.normaliser, scored_groups(options)) | {"extra_ids": extra})
        for ids, what in ((scored[-1]["missing_ids"], "missing, scored as empty"), (extra, "not in the reference")):
            if ids:
                logger.warning("%s: %d %s: %s", path, len(ids), what, some(ids))
    write_alignments(alignments, systems[0])
    if not options.other:
        show(scored[0], options)
    elif options.json:
        comparison = results.compare(*systems)
        both = {"second": scored[1], "comparison": comparison, "p_value": comparison["wer"]["p_value"]}
        print(json.dumps(scored[0] | both, ensure_ascii=False))
    else:
        for path, result in zip((options.hypotheses, options.other), scored, strict=True):
            print(f"{path}\n{results.describe(result, options.by_speaker)}\n")
        print(results.describe_comparison(results.compare(*systems)))


def ngram(options: Namespace) -> None:
    out = Outputs(options.data).file(options.out, ARPA)
    texts = [
        NAMED[options.normaliser](each.text or "") for path in options.data for each in read_transcripts(path).values()
    ]
    sentences = [[word for word in mixed_units(text) if word not in ("<s>", "</s>", "<unk>")] for text in texts]
    if not any(sentences):
        raise UserError(f"There is no text in {some(options.data)}.")
    out.write(arpa_lines(sentences, options.order))
    print(f"A {options.order}-gram model of {len(sentences)} sentences: {options.out}")


def scored_groups(options: Namespace) -> tuple[str, ...]:
    return ("corpus", "speaker") if options.json or options.by_speaker else ("corpus",)


def show(result: results.Result, options: Namespace) -> None:
    print(json.dumps(result, ensure_ascii=False) if options.json else results.describe(result, options.by_speaker))


def write_alignments(out: OutputFile | None, pairs: list[Pair]) -> None:
    if out:
        out.write(line for pair in pairs for line in results.alignment_lines(pair))
