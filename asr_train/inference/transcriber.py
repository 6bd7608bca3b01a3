"""Transcribes batches with a model and a decoding method."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.inference.config import DecodingConfig
from asr_train.inference.methods import METHODS, biased_method
from asr_train.inference.silence import invented_in_silence
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.encoders.base import StreamingEncoder
from asr_train.models.heads.base import Head, Search
from asr_train.models.heads.frame_synchronous import FrameSynchronous
from asr_train.models.heads.window_reader import WindowReader
from asr_train.models.outputs import Encoded
from asr_train.search.beam import Beam
from asr_train.search.hotwords import hotwords_of
from asr_train.search.hypothesis import Hypothesis

# Is shown each batch with its encoding, so that a loss can be computed without encoding the batch again.
Observer = Callable[[Recogniser, Encoded, Batch], None]


class Chunking(NamedTuple):
    """What decoding as a stream needs."""

    encoder: StreamingEncoder
    chunk: int  # frames
    head: FrameSynchronous
    new_beam: Callable[[], Beam]


class Transcriber:
    def __init__(
        self, model: Recogniser, config: DecodingConfig, confidence: bool = False, word_times: bool = False
    ) -> None:
        """Confidences and word times cost more work, so they come only if asked for, and if a head gives them."""
        self.model = model
        self.config = config
        self.wants_confidence = confidence
        heads = model.named_heads()
        name = type(model).__name__
        if not heads:
            raise UserError(f"{name} cannot transcribe: it needs a head, `ctc_scores` or `start_generation`.")
        possible = [key for key, method in METHODS.items() if set(method.heads) <= set(heads)]
        if config.method not in possible:
            raise UserError(f"This {name} cannot decode with {config.method}. Choose from: {', '.join(possible)}.")
        method = METHODS[config.method]
        self.heads = [heads[key] for key in method.heads or heads]
        if config.hotwords and "hotword_weight" not in method.settings:
            self.heads[0] = self._prompted(self.heads[0], heads)
        self.chunking = self._chunking(config.chunk_ms, self.heads[0]) if config.chunk_ms else None
        self.search: Search = (
            partial(self.chunking.head.search, self.chunking.new_beam)
            if self.chunking
            else method.build(self.heads, config, model.tokenizer)
        )
        timers = self.heads[0], *(heads[key] for key in heads if key != "transducer")  # that times only its own words
        self.timing_head = next((head for head in timers if word_times and head.times_words), None)
        first = self.heads[0]
        self.window_reader = first if isinstance(first, WindowReader) and first.reads_windows else None

    @property
    def streams(self) -> bool:
        return self.chunking is not None

    def with_options(
        self, config: DecodingConfig | None = None, confidence: bool = False, word_times: bool = False
    ) -> "Transcriber":
        return Transcriber(self.model, config or self.config, confidence, word_times)

    def of_batch(self, model: Recogniser, batch: Batch, observer: Observer | None = None) -> list[Transcript]:
        """To be called through a `Forward`."""
        for_loss = None
        if observer:
            for_loss = model.encode_for_heads(batch)
            observer(model, for_loss, batch)
        if self.chunking:
            encoded = self.chunking.encoder.as_streams(batch, self.chunking.chunk)
        else:
            encoded = model.encode_for_search(batch, for_loss)
        found = self.search(encoded, batch)
        reader = self.window_reader
        if reader:
            invented = invented_in_silence(reader, encoded, batch, [row[0] for row in found])
            found = [[Hypothesis([], 0.0, 0.0)] if drop else row for row, drop in zip(found, invented, strict=True)]
        transcripts = [Transcript(self._texts(hypotheses)) for hypotheses in found]
        best = [row[0] for row in found]
        if reader:
            pairs = zip(transcripts, best, strict=True)
            transcripts = [each._replace(has_failed=reader.has_failed(own.tokens)) for each, own in pairs]
        if self.wants_confidence:
            confidences = self.heads[0].confidences(encoded, batch, best)
            transcripts = [
                each._replace(confidence=value) for each, value in zip(transcripts, confidences, strict=True)
            ]
        if self.timing_head:
            times = self.timing_head.word_times(encoded, batch, best, self.model.tokenizer)
            transcripts = [each._replace(words=words) for each, words in zip(transcripts, times, strict=True)]
        return transcripts

    def _prompted(self, head: Head, heads: dict[str, Head]) -> Head:
        prompted = head.prompted(self.config.hotwords, self.model.tokenizer)
        if prompted:
            return prompted
        able = " or ".join(filter(None, map(biased_method, heads)))
        raise UserError(
            f"Hotwords do not act in this model's {self.config.method} search. "
            + (
                f"Choose the method {able} (in training, decoding.method), or"
                if able
                else "They need CTC, a transducer or Whisper, so"
            )
            + " leave them out. --hotwords none turns off a stored list."
        )

    def _chunking(self, milliseconds: int, head: Head) -> Chunking:
        encoder = self.model.streaming_encoder
        config = self.config
        if not (encoder and isinstance(head, FrameSynchronous)):
            raise UserError(
                "This model cannot decode in chunks or streams. That needs a Conformer that was trained with "
                "model.streaming=true."
            )
        size = config.beam if "beam" in METHODS[config.method].settings else None
        new_beam = partial(head.new_beam, size, hotwords_of(config, self.model.tokenizer))
        return Chunking(encoder, encoder.chunk_of(milliseconds), head, new_beam)

    def _texts(self, hypotheses: Sequence[Hypothesis]) -> list[tuple[str, float]]:
        """Different tokens may spell one text, which then keeps its best score."""
        scores: dict[str, float] = {}
        for hypothesis in hypotheses:
            scores.setdefault(self.model.tokenizer.decode(hypothesis.tokens), hypothesis.score)
        return list(scores.items())


def plain_forward(model: Recogniser) -> Forward:
    """For a model outside an engine."""

    @torch.no_grad()
    def forward(compute: Any, batch: Batch) -> Any:
        return compute(model, batch.to(next(model.parameters()).device))

    return forward
