"""Adapts a model to a domain's text and glossary. Its weights stay as they are, and its search changes."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.core.errors import UserError
from asr_train.core.terminal import aligned, quoted, rounded
from asr_train.data.corpus import Corpus, keep_apart, transcribed_part
from asr_train.data.formats.documents import text_files_in
from asr_train.data.formats.glossary import read_glossary
from asr_train.data.formats.source import ReadOptions
from asr_train.inference.config import DecodingConfig, stored_decoding, with_a_beam
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel, open_for_decoding
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.store.copying import copy_model
from asr_train.scoring import verdict
from asr_train.scoring.error_rates import Pair, totals
from asr_train.scoring.results import main_rate, title
from asr_train.search.token_lm import LM
from asr_train.storage.outputs import Outputs
from asr_train.storage.writing import new_folder
from asr_train.text.normalise import named_normaliser
from asr_train.tools.corpora import open_corpus, require_data
from asr_train.tools.domain_text import language_model

logger = logging.getLogger(__name__)

_KEPT_ENCODINGS = 2e9  # bytes
_MOST_DOUBLINGS = 3


class Sources(NamedTuple):
    """What a model is adapted to, and the speech that tells how well."""

    text: Sequence[str] = ()
    glossary: str | None = None
    valid: Sequence[str] = ()


def adapt(
    model: ModelChoice,
    out: str,
    sources: Sources,
    reading: ReadOptions,
    language: str | None = None,
    normaliser: str | None = None,
) -> dict[str, Any]:
    """Writes the adapted model into a new folder. Returns its decoding, and with validation data the verdict."""
    if not (sources.text or sources.glossary):
        raise UserError("There is nothing to adapt to. Name a text with --text, or a list of terms with --glossary.")
    if not sources.valid and (language or normaliser):
        raise UserError("--language and --normaliser act on the validation set. Name one with --valid.")
    target = Outputs([*sources.text, sources.glossary, *sources.valid], [model.name]).folder(out)
    files = text_files_in(sources.text)
    changes = _of_the_glossary(sources.glossary)
    require_data(sources.valid)
    corpora = [open_corpus(path, replace(reading, use="valid")) for path in dict.fromkeys(sources.valid)]
    opened = open_for_decoding(model)
    own = stored_decoding(opened.metadata.decoding, opened.folder, {"lm": "none"} if sources.text else {})
    if sources.glossary:  # it adds to what the model has
        changes["hotwords"] = list(dict.fromkeys([*own.hotwords, *changes["hotwords"]]))
        changes["spellings"] = own.spellings | changes["spellings"]
    result: dict[str, Any] = {"model": out}
    with new_folder(target) as folder:
        if sources.text:
            held_out = (utterance.text or "" for corpus in corpora for utterance in corpus.index)
            (folder / LM).write_bytes(language_model(files, opened.model.tokenizer, held_out, sources.text).as_bytes())
            changes |= {"lm": str(folder / LM), "lm_weight": DecodingConfig.lm_weight, "word_bonus": 0.0}
        config = replace(with_a_beam(own, opened.model.named_heads()), **changes)
        if corpora:
            trials = _Trials(opened, corpora, language, normaliser)
            config, outcome = trials.best_from(config, changes)
            result |= outcome
        else:
            Transcriber(opened.model, config)  # to refuse now what it would refuse later
        decoding = copy_model(opened.folder, folder, asdict(config), model.trust_code, list(model.weights_from))
    return result | {"decoding": decoding}


def _of_the_glossary(path: str | None) -> dict[str, Any]:
    if not path:
        return {}
    glossary = read_glossary(path)
    return {
        "hotwords": glossary.hotwords,
        "spellings": glossary.spellings,
        "hotword_weight": DecodingConfig.hotword_weight,
    }


class _Trial(NamedTuple):
    name: str
    config: DecodingConfig
    pairs: list[Pair]
    rate: float


class _Trials:
    """Decodes the validation data with one set of weights after another."""

    def __init__(self, opened: OpenModel, corpora: list[Corpus], language: str | None, normaliser: str | None) -> None:
        self.opened = opened
        self.language = language
        own = opened.transcriber({"language": language})
        normalise = named_normaliser(normaliser) if normaliser else opened.metadata.text
        self.normalise = normalise.assuming(opened.text_language(own))
        keep_apart(corpora)
        self.corpora = [transcribed_part(corpus, self.normalise) for corpus in corpora]
        opened.model.keep_frozen_outputs(FrozenOutputs(_KEPT_ENCODINGS))
        pairs = self._pairs(own)
        self.rate = main_rate(pairs)
        self.start = _Trial("start", own.config, pairs, totals(pairs)[self.rate] or 0.0)
        self.tried: list[_Trial] = []

    def best_from(self, config: DecodingConfig, changes: dict[str, Any]) -> tuple[DecodingConfig, dict[str, Any]]:
        """Tunes the weights that are among the changes. Returns the best decoding, and the verdict on it."""
        best = self._try(config)
        for key in ("lm_weight", "hotword_weight"):
            if key in changes:
                best = self._climb(best, key)
        outcome = verdict.judge(self.start.pairs, best.pairs, self.rate, len(self.tried), "Adapting")
        if outcome["verdict"] != "too_few_words":
            outcome["advice"] = ""  # which is about training
        # A glossary's terms may be too rare to show in these clips.
        is_kept = best.rate < self.start.rate or ("hotwords" in changes and best.rate == self.start.rate)
        if not is_kept:
            best = self.start
            outcome["summary"] += " Nothing beats the model's own decoding, so it keeps that."
        if not is_kept and "hotwords" in changes:
            outcome["summary"] += " The glossary is left out too. Without --valid, it is always kept."
        outcome["examples"] = verdict.examples(self.start.pairs, best.pairs)
        outcome |= {"main_rate": self.rate, "chosen": best.name}
        outcome["candidates"] = {each.name: each.rate for each in (self.start, *self.tried)}
        return best.config, outcome

    def _climb(self, best: _Trial, key: str) -> _Trial:
        """Doubles a weight for as long as that helps. If it does not at all, halves it, and at last tries none."""
        usual = getattr(best.config, key)
        higher = [usual * 2**power for power in range(1, _MOST_DOUBLINGS + 1)]
        lower = [usual / 2, 0.0] if key == "lm_weight" else [usual / 2, usual / 4]
        for weights in (higher, lower):
            first = best
            for weight in weights:
                change: dict[str, Any] = {key: weight}
                trial = self._try(replace(best.config, **change))
                if trial.rate >= best.rate:
                    break
                best = trial
            if best is not first:
                break
        return best

    def _try(self, config: DecodingConfig) -> _Trial:
        name = f"a beam of {config.beam}"
        if config.lm and not config.lm_weight:
            config = replace(config, lm=None, lm_weight=DecodingConfig.lm_weight)
        if config.lm:
            name += f", lm_weight={config.lm_weight:g}"
        if config.hotwords:
            name += f", hotword_weight={config.hotword_weight:g}"
        pairs = self._pairs(Transcriber(self.opened.model, config, language=self.language))
        self.tried.append(_Trial(name, config, pairs, totals(pairs)[self.rate] or 0.0))
        logger.info("With %s, the %s is %.1f.", name, title(self.rate), self.tried[-1].rate)
        return self.tried[-1]

    def _pairs(self, transcriber: Transcriber) -> list[Pair]:
        pairs = []
        for corpus in self.corpora:
            found = self.opened.transcribe_corpus(corpus, transcriber, self.opened.batching(DecodingOptions()))
            pairs += corpus.pairs({row: transcript.text for row, transcript in found.items()}, self.normalise)
        return pairs


def describe(result: dict[str, Any]) -> str:
    lines = []
    if "verdict" in result:
        rows = [["", title(result["main_rate"])]]
        for name, rate in result["candidates"].items():
            rows.append([f"chosen: {name}" if name == result["chosen"] else name, rounded(rate)])
        lines += [f"  {line}" for line in aligned(rows)]
        for example in result["examples"]:
            lines += ["", *(f"  {key + ':':6} {quoted(example[key])}" for key in ("said", "start", "final"))]
        lines += ["", *(f"Change in {each}" for each in result["changes"])]
        lines += filter(None, [result["summary"], result["advice"]])
    else:
        lines.append("Its weights are cautious ones, and its gain was not measured. --valid DATA tunes and measures.")
    lines.append(f"The adapted model is in {Path(result['model'])}.")
    if result["decoding"]["lm"] or result["decoding"]["hotwords"]:
        lines.append("Your text and terms can be read from that folder, so share it only as you would them.")
    return "\n".join(lines)
