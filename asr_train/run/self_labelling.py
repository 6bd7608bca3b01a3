"""Makes training data of data.unlabelled: cuts it, has a teacher transcribe it, and drops the doubtful labels."""

import logging
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from asr_train.audio.levels import cut_at_pauses, read_after
from asr_train.audio.reading import AudioError
from asr_train.audio.speech import parts_between_long_pauses
from asr_train.config.schema import RunConfig
from asr_train.core.batch import Row
from asr_train.core.errors import UserError, counted, duration
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.data.corpus import Corpus, untranscribed, warn_of, without_audio
from asr_train.data.formats.native import as_row
from asr_train.data.index.derived import IndexWithParts
from asr_train.data.loading.evaluation import Batching
from asr_train.data.loading.loader import read_part
from asr_train.data.overlap import shares_audio
from asr_train.data.unlabelled import START, Label, reasons_to_leave_out
from asr_train.engine.row_pass import RowPass
from asr_train.inference.aligning import cut_utterance
from asr_train.inference.config import stored_decoding
from asr_train.inference.cutting import Cut
from asr_train.models.store.weights import weight_values, weights_hash
from asr_train.objectives.builder import RunContext, open_other_model
from asr_train.run.data import RunData
from asr_train.run.label_files import fetch_labels, write_labels
from asr_train.run.rounds import teacher_of
from asr_train.run.starting_model import StartingModel
from asr_train.storage.files import JsonRow, cache_folder, read_rows
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.run_files import LABELS

logger = logging.getLogger(__name__)

_FINGERPRINT_KEY = "unlabelled"
_OWN_TEACHER = "own teacher"  # is a key beside the checksums, since a resumed run opens no teacher
_LONGEST = 20 * SAMPLE_RATE  # of a cut
_USUAL = 15 * SAMPLE_RATE
_SHORTEST = SAMPLE_RATE // 4


def with_labelled_speech(data: RunData, start: StartingModel, config: RunConfig) -> RunData:
    """The data with data.unlabelled after the other training sets. A resumed run opens no model for that."""
    run = start.run
    recorded = run.fingerprint.get(_FINGERPRINT_KEY, {})
    if run.resumed_from and bool(recorded) != bool(data.unlabelled):
        raise UserError("A resumed run cannot gain or lose data.unlabelled. Undo that, or choose another output_dir.")
    if not data.unlabelled:
        return data
    teacher = None
    is_own_teacher = _OWN_TEACHER in recorded
    if not run.resumed_from:
        teacher, is_own_teacher = _teacher(config, start)
    checksums = {_OWN_TEACHER: ""} if is_own_teacher else {}
    train = list(data.train)
    for place, whole in enumerate(data.unlabelled):
        name = f"unlabelled-{place}.labels.jsonl"
        if teacher:
            labels = _labels(_without_other_sets(whole, data), data.train, teacher, config.labelling.keep_share)
            checksums[name] = run.ranks.on_main(partial(write_labels, run, name, labels))
            manifest = f"unlabelled-{place}.manifest.jsonl"
            run.ranks.on_main(partial(_write_manifest, whole, labels, run, manifest))
        else:
            checksums[name] = recorded[name]
            run.ranks.on_main(partial(fetch_labels, run, name, recorded[name]))
        kept = [each for each in read_rows(run.folder / LABELS / name) if not each["left_out"]]
        if not kept:
            raise UserError(
                f"The teacher finds no words in {whole.name}. Check the audio, or name a labelling.teacher."
            )
        train.append(replace(_of_parts(whole, kept), is_model_labelled=True, is_self_labelled=is_own_teacher))
    return replace(data, train=train, unlabelled=[], fingerprint=data.fingerprint | {_FINGERPRINT_KEY: checksums})


def _teacher(config: RunConfig, start: StartingModel) -> tuple[StartingModel, bool]:
    """The teacher, and whether it knows no more of the sounds than the start does."""
    run = start.run
    name = teacher_of(config)
    if name == START:
        if start.model is None:
            raise UserError(
                "data.unlabelled needs a model that can transcribe it. Start from a pretrained recogniser with its own "
                "tokenizer and head, or name one in labelling.teacher."
            )
        return StartingModel(start.open, run, start.train, config.decoding), True
    # An earlier round's model is of the config's own class.
    trusts_code = config.labelling.trust_code or name != config.labelling.teacher
    other = open_other_model(name, "labelling.teacher", run.language, trusts_code)
    decoding = stored_decoding(other.metadata.decoding, other.folder, {})
    teacher = StartingModel(lambda: other.model, run, start.train, decoding)
    is_an_earlier_round = config.labelling.teacher in ("auto", START) and not config.data.train
    if is_an_earlier_round:
        return teacher, True
    has_the_starts_weights = start.model is not None and weights_hash(weight_values(start.model)) == other.weights
    return teacher, has_the_starts_weights


def _without_other_sets(corpus: Corpus, data: RunData) -> Corpus:
    """The rows that have audio, and share none with the sets that are scored."""
    warn_of(corpus.name, without_audio(corpus), "skipped for ")
    corpus = replace(corpus, chosen=corpus.chosen & (corpus.index.samples > 0))
    shared = shares_audio(corpus, [*data.valid, *(scored for _, scored in data.kept)])
    if shared.any():
        logger.info(
            "%s: %s left out, since their audio is validated on.", corpus.name, counted(int(shared.sum()), "row")
        )
    corpus = replace(corpus, chosen=corpus.chosen & ~shared)
    if not corpus:
        raise UserError(f"Nothing of {corpus.name} is left to label. Name other audio in data.unlabelled.")
    with_text = int((corpus.chosen & ~untranscribed(corpus.index) & (corpus.index.columns["words"] > 0)).sum())
    if with_text:
        logger.warning(
            "%s: the transcripts of %s are not used. data.train uses them.", corpus.name, counted(with_text, "row")
        )
    return corpus


def _labels(corpus: Corpus, transcribed: list[Corpus], teacher: StartingModel, keep_share: float) -> list[JsonRow]:
    """A row for each cut that has no transcript in those other sets, on rank 0."""
    cuts = _cuts(corpus, teacher.run)
    if not cuts:
        raise UserError(f"There is no speech in {corpus.name}.")
    is_transcribed = shares_audio(_of_parts(corpus, cuts), transcribed)[len(corpus.index) :]
    if is_transcribed.any():
        logger.info(
            "%s: data.train has the transcripts of %s.", corpus.name, counted(int(is_transcribed.sum()), "clip")
        )
    cuts = list(compress(cuts, ~is_transcribed))
    if not cuts:
        raise UserError(f"Nothing of {corpus.name} is left to label. Name other audio in data.unlabelled.")
    parts = _of_parts(corpus, cuts)
    found = teacher.labels(parts, parts)
    rows = [cut | found[row] | {"row": cut["row"]} for row, cut in enumerate(cuts, len(corpus.index)) if row in found]
    labels = [Label(row["text"], row["end"] - row["start"], row["confidence"], row["agreement"]) for row in rows]
    reasons = reasons_to_leave_out(labels, keep_share)
    for row, label, reason in zip(rows, labels, reasons, strict=True):
        row |= {"doubt": round(label.doubt, 4), "left_out": reason}
    counts = Counter(filter(None, reasons)) + Counter({"unreadable audio": len(cuts) - len(rows)})
    seconds = sum(label.seconds for label, reason in zip(labels, reasons, strict=True) if not reason)
    left_out = ", ".join(f"{count} for {reason}" for reason, count in counts.items()) or "none"
    logger.info("%s: %s are labelled for training. Left out: %s.", corpus.name, duration(seconds), left_out)
    return rows


def _cuts(corpus: Corpus, run: RunContext) -> list[JsonRow]:
    """The short clips as they are, and the speech in the long ones. Each has its row, its number and its seconds."""
    samples = corpus.index.samples
    long = replace(corpus, chosen=corpus.chosen & (samples > _LONGEST))
    spans = {}
    if long:
        key = derive_seed(corpus.index.meta["fingerprint"], _LONGEST, _USUAL)
        store = cache_folder(run.data.cache_dir) / f"speech-{key:016x}.jsonl"
        found = RowPass(run.ranks, 0, run.retry_policy).run(
            long, "cutting", [store], partial(_speech, long, run.retry_policy)
        )
        spans = run.ranks.from_main({row: each["spans"] for row, each in found.items()})
    cuts = []
    for row in corpus.rows.tolist():
        numbered = enumerate(spans.get(row, ()), 1) if long.chosen[row] else [(0, (0, int(samples[row])))]
        for number, (start, end) in numbered:
            cuts.append({"row": row, "number": number, "start": start / SAMPLE_RATE, "end": end / SAMPLE_RATE})
    return cuts


def _speech(
    corpus: Corpus, retry_policy: RetryPolicy, batching: Batching, needed: np.ndarray
) -> Generator[dict[int, JsonRow], None, None]:
    """Yields equally often on all ranks."""
    rows = np.flatnonzero(needed).tolist()
    ranks = batching.topology.processes
    for first in range(0, len(rows), ranks):
        own = rows[first : first + ranks][batching.topology.rank :][:1]
        yield {row: {"spans": _spans(corpus, row, retry_policy)} for row in own}


def _spans(corpus: Corpus, place: int, retry_policy: RetryPolicy) -> list[tuple[int, int]]:
    row = Row(corpus.index[place], int(corpus.index.samples[place]))
    read = partial(read_part, row)

    def find() -> list[tuple[int, int]]:
        spans = []
        for start, end in parts_between_long_pauses(read, row.samples, _USUAL):
            for piece in cut_at_pauses(partial(read_after, read, start), end - start, _LONGEST):
                spans.append((start, start + len(piece)))
                start += len(piece)
        return [(start, end) for start, end in spans if end - start >= _SHORTEST]

    try:
        return retry_policy.until_available(find)
    except AudioError as error:
        raise UserError(f"data.unlabelled: {error}") from error


def _of_parts(corpus: Corpus, cuts: list[JsonRow]) -> Corpus:
    """A corpus of these cuts alone."""
    index = IndexWithParts(corpus.index, [(cut["row"], _utterance(corpus, cut)) for cut in cuts])
    return replace(corpus, index=index, chosen=np.arange(len(index)) >= len(corpus.index))


def _utterance(corpus: Corpus, cut: JsonRow) -> Utterance:
    whole = corpus.index[cut["row"]]
    part = cut_utterance(whole, cut["number"], Cut(cut["start"], cut["end"], cut.get("text", ""), 1.0))
    if not cut["number"]:
        part = part._replace(id=whole.id, audio=whole.audio._replace(duration=cut["end"]))
    return part._replace(model_labelled=True)


def _write_manifest(corpus: Corpus, labels: list[JsonRow], run: RunContext, name: str) -> None:
    """Writes all labels as a manifest, for someone to correct. Those that were left out come first."""
    rows = []
    for label in sorted(labels, key=lambda label: (not label["left_out"], -label["doubt"])):
        utterance = _utterance(corpus, label)
        rows.append(as_row(utterance, utterance.audio.duration) | {key: label[key] for key in ("doubt", "left_out")})
    write_labels(run, name, rows)
    logger.info("The labels are in %s, with the most doubtful first.", Path(run.folder, LABELS, name))
