"""The commands on text alone, `score` and `ngram`. They import no torch."""

import json
import logging
from argparse import Namespace

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import Utterance
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.data.formats.source import ReadOptions, Use
from asr_train.data.formats.transcripts import Transcripts, paired, read_transcripts
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.storage.outputs import OutputFile, Outputs
from asr_train.text.ngram import ARPA, arpa_lines
from asr_train.text.normalise import NAMED
from asr_train.text.scripts import words_of

logger = logging.getLogger(__name__)


def score(options: Namespace) -> None:
    outputs = Outputs([options.reference, options.hypotheses, options.other, options.hotwords])
    alignments = None if options.alignments is None else outputs.file(options.alignments, results.ALIGNMENTS)
    paths = [path for path in (options.reference, options.hypotheses, options.other) if path]
    references, *others = _matched(
        paths, read_transcripts(paths, options.ids, belong_together=True, reading=_reading(options, "test"))
    )
    normaliser = NAMED[options.normaliser].assuming(options.language)
    if not references:
        raise UserError(f"{options.reference} holds no utterances.")
    untold = [key for key, each in references.items() if each.text is None]
    if untold:
        raise UserError(f"{options.reference} has no transcript for {some(untold)}. Add them.")
    systems = []
    scored = []
    for path, other in zip(paths[1:], others, strict=True):
        heard = {key: each.text for key, each in other.items() if each.text is not None}
        extra = [key for key in heard if key not in references]
        if extra and len(extra) == len(heard):
            raise UserError(
                f"No ID of {path} ({some(extra, 3)}) is in {options.reference} ({some([*references], 3)}). "
                "Spell them alike in both."
            )
        systems.append(paired(references, heard, normaliser))
        scored.append(results.score(systems[-1], options.normaliser, scored_groups(options)) | {"extra_ids": extra})
        if options.hotwords is not None:
            scored[-1]["hotwords"] = score_hotwords(systems[-1], read_hotwords(options.hotwords), normaliser)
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


def _matched(paths: list[str], files: list[Transcripts]) -> list[dict[str, Utterance]]:
    """Files without IDs are compared line by line."""
    without = [path for path, each in zip(paths, files, strict=True) if not each.has_ids]
    if not without:
        return [each.by_id for each in files]
    having = [path for path in paths if path not in without]
    if having:
        raise UserError(
            f"No ID of {having[0]} can be matched, since the lines of {without[0]} seem to be text alone. Give each "
            "line its ID. Or pass --ids if each begins with one already, or --no-ids if no file has any."
        )
    spoken = {key for each in files for key, utterance in each.by_id.items() if utterance.text}
    for path, each in zip(paths, files, strict=True):
        if not spoken <= each.by_id.keys():
            raise UserError(
                f"{path} has {len(each.by_id)} lines, where another file has {max(map(int, spoken))}. Without IDs, "
                "they are compared line by line, so an empty transcript needs an empty line. If each line begins "
                "with an ID, pass --ids."
            )
    logger.info("The files have no IDs, so they are compared line by line.")
    return [{key: utterance for key, utterance in each.by_id.items() if key in spoken} for each in files]


def ngram(options: Namespace) -> None:
    out = Outputs(options.data).file(options.out, ARPA)
    texts = []
    normaliser = NAMED[options.normaliser].assuming(options.language)
    files = read_transcripts(options.data, options.ids, reading=_reading(options, "train"))
    for path, (rows, has_ids) in zip(options.data, files, strict=True):
        texts += [normaliser(each.text or "", each.language) for each in rows.values() if each.text or has_ids]
        if not has_ids and options.ids is None:
            logger.info("Each line of %s is taken as a whole sentence. If it begins with an ID, pass --ids.", path)
    sentences = [[word for word in words_of(text) if word not in ("<s>", "</s>", "<unk>")] for text in texts]
    if not any(sentences):
        raise UserError(f"There is no text in {some(options.data)}.")
    out.write(arpa_lines(sentences, options.order))
    print(f"A {options.order}-gram model of {len(sentences)} sentences: {options.out}")


def scored_groups(options: Namespace) -> tuple[str, ...]:
    if options.json or options.by_speaker:
        return ("corpus", "speaker")
    return ("corpus",)


def show(result: results.Result, options: Namespace) -> None:
    print(json.dumps(result, ensure_ascii=False) if options.json else results.describe(result, options.by_speaker))


def write_alignments(out: OutputFile | None, pairs: list[Pair]) -> None:
    if out:
        out.write(line for pair in pairs for line in results.alignment_lines(pair))


def _reading(options: Namespace, use: Use) -> ReadOptions:
    return ReadOptions(columns=options.columns, subset=options.subset, split=options.split, use=use)
