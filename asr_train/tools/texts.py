"""Scores transcripts, and makes language models from them. Nothing here imports torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import Utterance
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.data.formats.source import ReadOptions
from asr_train.data.formats.transcripts import Transcripts, paired, read_transcripts
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.scoring.tally import Tally
from asr_train.storage.outputs import Outputs
from asr_train.text.arpa import ARPA, arpa_lines
from asr_train.text.normalise import Normaliser, named_normaliser, plain_text
from asr_train.text.scripts import words_of

logger = logging.getLogger(__name__)

_ARPA_MARKERS = ("<s>", "</s>", "<unk>")


@dataclass(frozen=True)
class TextOptions:
    """How files of text, or manifests, are read and normalised."""

    normaliser: str = "none"
    language: str | None = None  # whose rules fold the case, where the data name none
    ids: bool | None = None  # whether each line begins with an ID; by default, only if the files show it
    reading: ReadOptions = field(default_factory=ReadOptions)

    @property
    def normalise(self) -> Normaliser:
        return named_normaliser(self.normaliser).assuming(self.language)


class ScoreResult(NamedTuple):
    paths: Sequence[str]  # of each system's hypotheses
    scores: list[results.Result]  # of each system
    comparison: results.Result | None  # of two systems

    @property
    def is_complete(self) -> bool:
        return all(each["complete"] for each in self.scores)

    def as_json(self) -> dict[str, Any]:
        if not self.comparison:
            return self.scores[0]
        p_value = self.comparison[self.scores[0]["main_rate"]]["p_value"]
        return self.scores[0] | {"second": self.scores[1], "comparison": self.comparison, "p_value": p_value}

    def describe(self, by_speaker: bool = False) -> str:
        texts = [results.describe(each, by_speaker) for each in self.scores]
        if not self.comparison:
            return texts[0]
        parts = [f"{path}\n{text}" for path, text in zip(self.paths, texts, strict=True)]
        parts.append(results.describe_comparison(self.comparison, self.scores[0]["main_rate"]))
        if not self.is_complete:
            parts[-1] += "\nThis is of the utterances that both have."
        return "\n\n".join(parts)


def score(
    reference: str,
    hypotheses: Sequence[str],
    options: TextOptions,
    groups: Sequence[str] = ("corpus", "speaker"),
    hotwords: str | None = None,
    alignments: str | None = None,
) -> ScoreResult:
    """Scores one system's transcripts, or two systems' and whether they differ. `alignments` gets the first one's."""
    paths = [reference, *hypotheses]
    alignments_file = None
    if alignments is not None:
        alignments_file = Outputs([*paths, hotwords]).file(alignments, results.ALIGNMENTS)
    files = read_transcripts(paths, options.ids, belong_together=True, reading=replace(options.reading, use="test"))
    references, *systems = _matched(paths, files)
    _require_references(reference, references)
    tallies = []
    scores = []
    for path, system in zip(hypotheses, systems, strict=True):
        texts = {key: each.text for key, each in system.items() if each.text is not None}
        extra = [key for key in texts if key not in references]
        if extra and len(extra) == len(texts):
            raise UserError(
                f"No ID of {path} ({some(extra, 3)}) is in {reference} ({some(list(references), 3)}). "
                "Spell them alike in both."
            )
        scorable = {key: text for key, text in texts.items() if key in references and references[key].text is not None}
        pairs = _with_words_left(paired(references, scorable, options.normalise), references, path)
        tallies.append(Tally.of(pairs))
        result = results.score(tallies[-1], options.normaliser, groups)
        result["extra_ids"] = extra
        if hotwords is not None:
            result["hotwords"] = score_hotwords(pairs, read_hotwords(hotwords), options.normalise)
        _warn_of_ids(path, [key for key in result["missing_ids"] if key not in texts], "missing, and not scored")
        _warn_of_ids(path, extra, "not in the reference")
        scores.append(result)
    if alignments_file:
        alignments_file.write(results.alignment_lines(tallies[0].pairs))
    comparison = None
    if len(tallies) == 2:
        comparison = results.compare(*tallies)
    return ScoreResult(hypotheses, scores, comparison)


def _require_references(path: str, references: dict[str, Utterance]) -> None:
    if not references:
        raise UserError(f"{path} holds no utterances.")
    untranscribed = [key for key, each in references.items() if each.text is None]
    if len(untranscribed) == len(references):
        raise UserError(f"{path} has no transcript for {some(untranscribed)}. Add them.")
    _warn_of_ids(path, untranscribed, "without a transcript, and not scored")


def _with_words_left(pairs: list[Pair], references: dict[str, Utterance], path: str) -> list[Pair]:
    """Leaves out, as `evaluate` does, the speech whose reference the normaliser empties, such as [inaudible]."""
    kept = []
    emptied = []
    for pair, given in zip(pairs, references.values(), strict=True):
        if not pair.reference and plain_text(given.text or ""):
            emptied.append(pair.id)
        else:
            kept.append(pair)
    _warn_of_ids(path, emptied, "not scored, as the normaliser leaves nothing of the reference")
    return kept


def _warn_of_ids(path: str, ids: list[str], what: str) -> None:
    if ids:
        logger.warning("%s: %d %s: %s", path, len(ids), what, some(ids))


def _matched(paths: list[str], files: list[Transcripts]) -> list[dict[str, Utterance]]:
    """Returns each file's utterances by ID. Files without IDs are matched line by line."""
    without_ids = [path for path, file in zip(paths, files, strict=True) if not file.has_ids]
    if not without_ids:
        return [file.by_id for file in files]
    with_ids = [path for path in paths if path not in without_ids]
    if with_ids:
        raise UserError(
            f"No ID of {with_ids[0]} can be matched, since the lines of {without_ids[0]} seem to be text alone. Give "
            "each line its ID. Or pass --ids if each begins with one already, or --no-ids if no file has any."
        )
    filled_lines = {key for file in files for key, utterance in file.by_id.items() if utterance.text}
    for path, file in zip(paths, files, strict=True):
        if not filled_lines <= file.by_id.keys():
            raise UserError(
                f"{path} has {len(file.by_id)} lines, where another file has {max(map(int, filled_lines))}. Without "
                "IDs, they are compared line by line, so an empty transcript needs an empty line. If each line begins "
                "with an ID, pass --ids."
            )
    logger.info("The files have no IDs, so they are compared line by line.")
    return [{key: utterance for key, utterance in file.by_id.items() if key in filled_lines} for file in files]


def ngram(data: Sequence[str], out: str, options: TextOptions, order: int = 3) -> int:
    """Writes an ARPA language model of the texts, and returns the number of their sentences."""
    out_file = Outputs(data).file(out, ARPA)
    files = read_transcripts(list(data), options.ids, reading=replace(options.reading, use="train"))
    normalise = options.normalise
    sentences = []
    for path, file in zip(data, files, strict=True):
        if not file.has_ids and options.ids is None:
            logger.info("Each line of %s is taken as a whole sentence. If it begins with an ID, pass --ids.", path)
        for utterance in file.by_id.values():
            # An empty line is no sentence, and neither is untranscribed speech. The empty transcript of silence is one.
            if utterance.text or (file.has_ids and utterance.text is not None):
                words = words_of(normalise(utterance.text or "", utterance.language))
                sentences.append([word for word in words if word not in _ARPA_MARKERS])
    if not any(sentences):
        raise UserError(f"There is no text in {some(data)}.")
    out_file.write(arpa_lines(sentences, order))
    return len(sentences)
