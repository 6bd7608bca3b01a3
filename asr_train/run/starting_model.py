"""The model that a fine-tune starts from, as something that transcribes the run's data before training."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from asr_train.checkpoint.start import without_logging
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus
from asr_train.data.holdout import sample_of
from asr_train.data.loading.evaluation import Batching
from asr_train.data.unlabelled import agreement_of
from asr_train.engine.frozen import whole_copy
from asr_train.engine.row_pass import RowPass
from asr_train.inference.config import DecodingConfig, with_a_beam
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.language import AUTO
from asr_train.models.store.weights import weight_values, weights_hash
from asr_train.objectives.builder import RunContext
from asr_train.run.speech_check import decoding_for
from asr_train.storage.files import JsonRow, cache_folder, finite
from asr_train.text.style import agreement

_SAMPLE_SECONDS = 120
_LEAST_AGREEMENT = 0.2  # with fewer of the words right, a model does not know the language


class Decoder(NamedTuple):
    key: int  # a hash of all that decides its transcripts
    decoding: DecodingConfig
    forward: Forward


class Transcribed(NamedTuple):
    label: str
    transcript: str
    language: str | None


class Sample(NamedTuple):
    """What a starting model writes for a few labelled clips."""

    clips: list[Transcribed]

    @property
    def is_understood(self) -> bool:
        return agreement(self.clips) >= _LEAST_AGREEMENT


def with_labels(corpus: Corpus, transcripts: dict[int, str], run: RunContext) -> list[Transcribed]:
    found = []
    for row in sorted(transcripts):
        utterance = corpus.index[row]
        found.append(Transcribed(utterance.text or "", transcripts[row], utterance.language or run.language))
    return found


def greedy_decoding(corpora: list[Corpus], run: RunContext) -> DecodingConfig:
    """How a starting model decodes. The corpora show whether it is for speech."""
    with without_logging():  # the run says the same of its own model
        return decoding_for(DecodingConfig(speech_detector=run.decoding.speech_detector), corpora, run.ranks)


def transcriber_for(
    corpus: Corpus, start: Recogniser, decoding: DecodingConfig, word_times: bool = False
) -> Transcriber:
    """A transcriber with a frozen copy of the start, which detects the language if the run is to teach it a new one.

    Such a language has no stand-in yet, and the model would refuse it.
    """
    rule = start.languages
    language = None
    if rule and rule.detects and not rule.known(rule.default):
        rule.adopt(None, rule.state)
        if not all(map(rule.known, filter(None, corpus.index.meta["languages"]))):
            language = AUTO
    return Transcriber(start, decoding, word_times=word_times, language=language)


@dataclass
class StartingModel:
    """It has the vocabulary that it came with, and is opened only when it is needed."""

    open: Callable[[], Recogniser | None]  # gives None if the run starts from nothing that can transcribe
    run: RunContext
    train: list[Corpus]  # which shows whether the model is for speech
    decoding: DecodingConfig | None = None  # that of a teacher, which is given a beam; by default, greedy search

    @cached_property
    def model(self) -> Recogniser | None:
        return self.open()

    @cached_property
    def decoder(self) -> Decoder:
        model = self.model
        assert model
        model.calibrate(self.run.ranks.device)
        model.decode_roughly()
        setup = self.run.setup
        decoding = greedy_decoding(self.train, self.run)
        if self.decoding:
            careful = with_a_beam(self.decoding, model.named_heads())
            decoding = replace(careful, speech_detector=careful.detects_speech and decoding.detects_speech)
        weights = weights_hash(weight_values(model))
        key = derive_seed(weights, asdict(model.config), model.stored_state(), decoding.identity(), setup.frozen_form)
        forward = whole_copy(model, setup, self.run.ranks.device)
        return Decoder(key, decoding, forward)

    def sample(self, labelled: Corpus) -> Sample:
        transcripts = self.transcripts(labelled, sample_of(labelled, _SAMPLE_SECONDS))
        return Sample(self.run.ranks.from_main(with_labels(labelled, transcripts, self.run)))

    def transcripts(self, corpus: Corpus, part: Corpus) -> dict[int, str]:
        """Its transcripts of a part of the corpus, by row, on rank 0."""
        return {row: each["text"] for row, each in self.labels(corpus, part).items()}

    def labels(self, corpus: Corpus, part: Corpus) -> dict[int, JsonRow]:
        """The same, with how sure a teacher is of each. Other runs find them in the cache."""
        run = self.run
        rows = np.packbits(corpus.chosen).tobytes().hex()
        key = derive_seed(self.decoder.key, corpus.index.meta["fingerprint"], rows)
        store = cache_folder(run.data.cache_dir) / f"transcripts-{key:016x}.jsonl"
        row_pass = RowPass(run.ranks, run.data.workers(run.ranks.device.type == "cuda"), run.retry_policy)
        what = "teacher's transcript" if self.decoding else "starting model's transcript"
        found = row_pass.run(part, what, [store], partial(self._transcribe, part))
        return {row: each for row, each in found.items() if part.chosen[row]}

    def _transcribe(
        self, corpus: Corpus, batching: Batching, needed: np.ndarray
    ) -> Generator[dict[int, JsonRow], None, None]:
        assert self.model
        _, decoding, forward = self.decoder
        transcriber = transcriber_for(corpus, self.model, decoding).with_options(confidence=bool(self.decoding))
        with closing(transcribe_corpus(corpus, transcriber, forward, batching, needed)) as batches:
            for batch in batches:
                yield {row: self._stored(transcript) for row, transcript in batch.transcripts.items()}

    def _stored(self, transcript: Transcript) -> JsonRow:
        if not self.decoding:
            return {"text": transcript.text}
        confidence = round(finite(transcript.confidence) or 0.0, 4)
        return {
            "text": transcript.text,
            "confidence": confidence,
            "agreement": round(agreement_of(transcript.nbest), 4),
        }
