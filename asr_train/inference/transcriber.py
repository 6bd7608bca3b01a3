"""Transcribes batches with a model and the options of one call."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from asr_train import longform
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.evaluation import Batching, LongClip
from asr_train.inference.config import OFFLINE_CHUNK_MS, DecodingConfig
from asr_train.inference.languages import LanguageDetector, detect_rows
from asr_train.inference.methods import METHODS, biased_method, heads_used
from asr_train.inference.scripts import search_in_script
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.detection import Scores, preference_for
from asr_train.models.heads.base import Head
from asr_train.models.language import AUTO
from asr_train.models.outputs import Encoded
from asr_train.models.streaming import StreamSession
from asr_train.search.hotwords import hotword_scorer
from asr_train.search.hypothesis import Hypothesis, SearchOptions, Word
from asr_train.search.ngram import ngram_scorer
from asr_train.search.scorer import Scorer
from asr_train.search.spellings import Speller
from asr_train.text.languages import language_code

# Each takes the settings, the tokenizer and the searching head's name. It gives a scorer if the settings ask for one.
SCORERS = (
    ngram_scorer,
    hotword_scorer,
)
# The settings that no scorer is built from, so that a change of them need not load a language model again.
_NOT_FOR_SCORERS = ("beam", "ctc_weight", "length_penalty", "spellings", "chunk_ms", "endpoint_ms", "speech_detector")
_MOST_BATCH_SECONDS = 1920  # whatever fits, so that an interrupted command loses little

# Is shown each batch with its encoding, so that a loss can be computed without encoding the batch again.
Observer = Callable[[Recogniser, Encoded, Batch], None]


class Transcriber:
    """A model with decoding options. It changes neither the model nor itself, so threads may share both.

    The language comes with each row of a batch. Whoever loads the rows gives them the call's `language`.
    """

    def __init__(
        self,
        model: Recogniser,
        config: DecodingConfig,
        confidence: bool = False,
        word_times: bool = False,
        *,
        language: str | None = None,
        scorers: Sequence[Scorer] | None = None,
    ) -> None:
        """Confidences and word times cost more work, so they come only if asked for, and if a head gives them.

        `scorers` take the place of those that the config describes.
        """
        self.model = model
        self.config = config
        self.language = language
        if language:
            model.require_language(language)
        self.language_bonus: Scores = {}  # the log-prior of each language that may be detected
        if model.languages and language != AUTO:
            self.language_bonus = preference_for(model.languages.preferred)
        self.wants_confidence = confidence
        self.wants_word_times = word_times
        heads = model.named_heads()
        _require_method(model, heads, config.method)
        name, *others = heads_used(config.method, heads)
        self.head = heads[name]
        self.rescoring_head = heads[others[0]] if others else None

        settings = METHODS[config.method].settings
        for_scorers = config
        self.prompt = ""
        self._phrases_in_the_prompt: Sequence[str] = ()
        if config.hotwords and "hotword_weight" not in settings:
            self._phrases_in_the_prompt = config.hotwords
            self.head = self._prompted(heads)
            for_scorers = replace(config, hotwords=[])
        if config.has_lexicon and not self.head.takes_lexicon:
            raise UserError(
                "A pretrained transducer cannot search with an ARPA file. `asr-train adapt` takes its text."
            )
        self.speller = Speller(config.spellings)
        if scorers is None:
            built = (make(for_scorers, model.tokenizer, name) for make in SCORERS)
            scorers = [scorer for scorer in built if scorer]
        self.options = SearchOptions(
            beam=config.beam if "beam" in settings else None,
            length_penalty=config.length_penalty if "length_penalty" in settings else 0.0,
            scorers=scorers,
        )

        self.streams = config.chunk_ms is not None
        self.has_session = self.open_session() is not None
        self.timing_head = self._timing_head(heads) if word_times else None

    @property
    def named_language(self) -> str | None:
        """The call's language, unless that is to be detected."""
        if self.language == AUTO:
            return None
        return self.language

    @property
    def long_form(self) -> longform.WindowDecoder | None:
        """What decodes long audio a window at a time, if the searching head can do that."""
        if self.streams:
            return None
        return longform.window_decoder(self.model, self.head, self.search, self.timing_head)

    def fitted(self, batching: Batching) -> Batching:
        """The batching with as much audio as its room holds for this model and search."""
        seconds = batching.seconds
        bytes_a_sample = self.model.decoding_bytes(self.config.most_hypotheses)
        if bytes_a_sample:
            fitting = batching.room / bytes_a_sample / SAMPLE_RATE
            seconds = max(seconds, min(fitting, _MOST_BATCH_SECONDS))
        most_cost = None
        if self.long_form and not self.config.detects_speech:
            # Recordings that are not cut into parts share a batch, but room adds none: it could take too long.
            most_cost = int(self.model.longest_clip * seconds / batching.seconds)
        return batching._replace(seconds=seconds, most_cost=most_cost)

    def with_options(
        self, config: DecodingConfig | None = None, confidence: bool | None = None, word_times: bool | None = None
    ) -> "Transcriber":
        """A transcriber of the same model with these options changed. It shares the scorers if they stay the same."""
        config = config or self.config
        if confidence is None:
            confidence = self.wants_confidence
        if word_times is None:
            word_times = self.wants_word_times
        scorers = None
        if _have_equal_scorers(config, self.config):
            scorers = self.options.scorers
        other = Transcriber(self.model, config, confidence, word_times, language=self.language, scorers=scorers)
        if self.prompt:
            return other.told(self.prompt) or other
        return other

    def with_language(self, language: str | None, model: Recogniser) -> "Transcriber":
        """A transcriber with the same options for a call that names this language, with the model for that."""
        scorers = None
        if model is self.model:
            scorers = self.options.scorers
        details = (self.wants_confidence, self.wants_word_times)
        return Transcriber(model, self.config, *details, language=language, scorers=scorers)

    def detector(self, forward: Forward) -> LanguageDetector:
        return LanguageDetector(self.model, forward, self.language_bonus)

    def among(self, clips: Sequence[LongClip], forward: Forward) -> "Transcriber":
        """A copy whose detection of languages leans to those of these clips, which stand for a corpus."""
        other = copy.copy(self)
        other.language_bonus = self.detector(forward).bonus_of_corpus(clips)
        return other

    def for_a_stream(self, **changes: Any) -> "Transcriber":
        """A transcriber with these settings changed. Unless one is given or stored, it has the usual chunk size."""
        settings = asdict(self.config) | changes
        if settings["chunk_ms"] is not None:
            return self.with_options(build(DecodingConfig, settings))
        usual = self.with_options(build(DecodingConfig, settings | {"chunk_ms": self.model.usual_chunk_ms}))
        if usual.has_session:
            return usual
        return usual.with_options(replace(usual.config, chunk_ms=OFFLINE_CHUNK_MS))

    def told(self, text: str) -> "Transcriber | None":
        """A copy whose model takes this for what was said before the audio. None if it takes no prompt."""
        prompted = self.head.prompted([*self._phrases_in_the_prompt, text], self.model.tokenizer)
        if not prompted:
            return None
        other = copy.copy(self)
        other.head = prompted
        other.prompt = text
        return other

    def expecting(self, text: str) -> "Transcriber":
        """A copy that gives the same transcripts, and may give one sooner if it begins as this text does."""
        other = copy.copy(self)
        if self.options.beam is None:
            other.head = self.head.expecting(self.model.tokenizer.encode(text))
        return other

    def open_session(self, language: str | None = None) -> StreamSession | None:
        """A session for one recording, whose row has this language. None unless model and search read chunks."""
        config = self.config
        if not config.chunk_ms or config.has_lexicon or "chunk_ms" not in METHODS[config.method].settings:
            return None
        options = self.options._replace(banned=self.model.foreign_tokens(self.language or language))
        return self.model.open_stream(self.head, options, config.chunk_ms)

    def of_batch(self, model: Recogniser, batch: Batch, observer: Observer | None = None) -> list[Transcript]:
        """Transcribes each row. It is called through a `Forward`."""
        encoded, batch = self._encode(model, batch, observer)
        found = self.search(encoded, batch)
        best = [hypotheses[0] for hypotheses in found]
        confidences = [0.0] * len(found)
        if self.wants_confidence:
            confidences = self.head.confidences(encoded, batch, best)
        words: Sequence[list[Word] | None] = [None] * len(found)
        if self.timing_head:
            words = self.timing_head.word_times(encoded, batch, best, self.model.tokenizer)
        transcripts = []
        for place, row in enumerate(batch.rows):
            transcript = Transcript(self._texts(found[place]), words[place], confidences[place])
            transcripts.append(transcript._replace(has_failed=best[place].has_failed, language=self.language_of(row)))
        return transcripts

    def language_of(self, row: Row) -> str | None:
        """The code of the language in which a row is decoded, once any detection is done."""
        language = row.utterance.language
        if language in (None, AUTO):
            language = self.model.default_language
        if not language and self.model.languages:
            language = self.model.languages.assumed
        if not language or language == AUTO:
            return None
        return language_code(language) or language

    def search(self, encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        """Finds each row's hypotheses, best first."""
        found = search_in_script(self.model, self.head, encoded, batch, self.options)
        if self.rescoring_head is None:
            return found
        candidates = [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in found]
        second_scores = self.rescoring_head.log_likelihoods(encoded, batch, candidates)
        return [self._rescored(hypotheses, scores) for hypotheses, scores in zip(found, second_scores, strict=True)]

    def _encode(self, model: Recogniser, batch: Batch, observer: Observer | None) -> tuple[Encoded, Batch]:
        """The encoding for the search, and the batch with the languages that were detected."""
        session = self.open_session()
        if session:
            encoded = session.encode_clips(batch)
        else:
            is_for_loss = observer is not None and model.shares_encoding
            encoded = model.encode_batch(batch, for_search=not is_for_loss)
        encoded, batch = detect_rows(model, encoded, batch, self.language_bonus)
        if observer:
            for_loss = encoded
            if session or not model.shares_encoding:
                for_loss = model.encode_batch(batch)
            observer(model, for_loss, batch)
        return encoded, batch

    def _rescored(self, hypotheses: Sequence[Hypothesis], second_scores: Sequence[float]) -> list[Hypothesis]:
        """Ranks hypotheses by the weighted sum of both heads' scores."""
        weight = self.config.ctc_weight
        rescored = []
        for hypothesis, second_score in zip(hypotheses, second_scores, strict=True):
            rescored.append(Hypothesis(hypothesis.tokens, weight * hypothesis.score + (1 - weight) * second_score))
        return sorted(rescored, key=lambda hypothesis: -hypothesis.score)

    def _prompted(self, heads: Mapping[str, Head]) -> Head:
        """The searching head with the hotwords as its prompt, for a method that has no scorer for them."""
        prompted = self.head.prompted(self.config.hotwords, self.model.tokenizer)
        if prompted:
            return prompted
        methods = [method for method in map(biased_method, heads) if method]
        remedy = "They need a beam search, so"
        if methods:
            remedy = f"Choose the method {' or '.join(methods)} (in training, decoding.method), or"
        raise UserError(
            f"Hotwords do not act in this model's {self.config.method} search. {remedy} leave them out. "
            "--hotwords none turns off a stored list."
        )

    def _timing_head(self, heads: Mapping[str, Head]) -> Head | None:
        """The searching head if it gives times, or else another. A transducer can time only what it wrote itself."""
        others = [head for name, head in heads.items() if name != "transducer"]
        return next((head for head in [self.head, *others] if head.times_words), None)

    def _texts(self, hypotheses: Sequence[Hypothesis]) -> list[tuple[str, float]]:
        """The texts with their scores. Different tokens may spell one text, which then keeps its best score."""
        scores: dict[str, float] = {}
        for hypothesis in hypotheses:
            scores.setdefault(self.model.tokenizer.decode(hypothesis.tokens), hypothesis.score)
        return list(scores.items())


def plain_forward(model: Recogniser) -> Forward:
    """The `Forward` of a model outside an engine."""

    @torch.no_grad()
    def forward(compute: Any, batch: Batch) -> Any:
        return compute(model, batch.to(next(model.parameters()).device))

    return forward


def _require_method(model: Recogniser, heads: Mapping[str, Head], method: str) -> None:
    name = type(model).__name__
    if not heads:
        raise UserError(f"{name} cannot transcribe: it needs a head, `ctc_scores` or `start_generation`.")
    possible = [each for each in METHODS if set(heads_used(each, heads)) <= set(heads)]
    if method not in possible:
        raise UserError(f"This {name} cannot decode with {method}. Choose from: {', '.join(possible)}.")


def _have_equal_scorers(first: DecodingConfig, second: DecodingConfig) -> bool:
    return all(value == getattr(second, key) for key, value in vars(first).items() if key not in _NOT_FOR_SCORERS)
