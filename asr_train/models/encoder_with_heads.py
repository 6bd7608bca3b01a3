"""Our own models: any encoder, under the heads that the config asks for."""

from typing import Any, ClassVar, Self

from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.models.composed import ComposedModel
from asr_train.models.config import HeadsConfig, ModelConfig
from asr_train.models.encoders.base import Encoder, StreamingEncoder
from asr_train.models.heads.attention import AttentionHead, DecoderShape
from asr_train.models.heads.base import FrameSynchronous, Head
from asr_train.models.heads.ctc import CtcHead
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.outputs import Encoded, Term
from asr_train.models.streaming import ChunkedSession, StreamSession
from asr_train.search.hypothesis import SearchOptions
from asr_train.text.tokenizers import Tokenizer


class EncoderWithHeads(ComposedModel):
    """An encoder under our heads. A subclass names its `config_class`, and the `encoder_class` built from that."""

    config_class: ClassVar[type[ModelConfig]] = HeadsConfig
    encoder_class: ClassVar[type[Encoder] | None] = None
    vocabulary_weights = ("ctc", "decoder.embedding", "decoder.output", *TransducerHead.vocabulary_weights)

    def __init__(self, config: HeadsConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = self.build_encoder()
        if "width" not in dir(self.encoder):
            raise UserError(f"{type(self.encoder).__name__} must set `self.width` to the size of its states.")
        self.width = self.encoder.width
        for name, head in self.build_heads().items():
            self.add_module(name, head)
            if self.streaming_encoder and isinstance(head, FrameSynchronous):
                head.frame_seconds = self.streaming_encoder.frame_ms / 1000

    def build_encoder(self) -> Encoder:
        if self.encoder_class is None or not isinstance(self.config, HeadsConfig):
            raise UserError(
                f"{type(self).__name__} must name an `encoder_class`, and a `config_class` derived from HeadsConfig."
            )
        return self.encoder_class(self.config)

    def build_heads(self) -> dict[str, nn.Module]:
        """The heads that the config asks for, each of them a `Head` too. A new kind of head is added here."""
        config = self.config
        tokens = len(self.tokenizer)
        classes = tokens + 1  # the blank, and the decoder's start and end
        heads: dict[str, nn.Module] = {}
        if config.transducer.width:
            products = self.products_a_sample(self.encoder)
            transducer = TransducerHead(
                config.transducer, self.width, classes, 1 - config.ctc_weight, config.dropout, products
            )
            if config.consistency_weight:
                transducer.views = 2  # both are encoded anyway
            heads["transducer"] = transducer
        if config.ctc_weight:
            heads["ctc"] = CtcHead(self.width, classes, tokens, config.ctc_weight, config.consistency_weight)
        if config.decoder_layers:
            shape = DecoderShape(config.decoder_layers, self.width, config.heads, config.feed_forward, config.dropout)
            heads["decoder"] = AttentionHead(shape, classes, 1 - config.ctc_weight, config.label_smoothing)
        return heads

    def named_heads(self) -> dict[str, Head]:
        return {name: module for name, module in self.named_children() if isinstance(module, Head)}

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        return self.encoder(batch)

    def output_frames(self, samples: Any) -> Any:
        return self.encoder.output_frames(samples)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return super().counts(batch) | self.encoder.counts(batch)

    def losses_from(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        lengths = encoded.lengths[: len(batch.rows)]
        promised = self.output_frames(batch.lengths)
        if not lengths.is_cpu or lengths.tolist() != promised.tolist() or lengths.max() > encoded.states.shape[1]:
            raise UserError(
                f"{type(self.encoder).__name__} gave {encoded.states.shape[1]} frames with the lengths {lengths}, "
                f"and its `output_frames` says {promised}. They must be equal, on the host, and within the states."
            )
        return super().losses_from(encoded, batch)

    def blocks(self) -> list[nn.Module]:
        blocks = list(self.encoder.blocks())
        for head in self.named_heads().values():
            blocks += head.blocks()
        return blocks

    @property
    def skips_parameters(self) -> bool:
        return self.encoder.skips_parameters

    @property
    def tracing_obstacle(self) -> str | None:
        return self.encoder.tracing_obstacle

    @property
    def streaming_encoder(self) -> StreamingEncoder | None:
        if isinstance(self.encoder, StreamingEncoder):
            return self.encoder
        return None

    def open_stream(self, head: Head, options: SearchOptions, chunk_ms: int) -> StreamSession | None:
        if isinstance(self.encoder, StreamingEncoder) and isinstance(head, FrameSynchronous):
            return ChunkedSession(self.encoder, head, options, chunk_ms)
        return None

    def head_weights(self, head: str) -> list[str]:
        if len(self.named_heads()) > 1:
            return [head]
        return []

    def as_speech_encoder(self) -> Self:
        for name in self.named_heads():
            delattr(self, name)
        return self
