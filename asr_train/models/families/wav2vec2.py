"""wav2vec2, HuBERT and WavLM under our CTC head."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from torch import Tensor, nn

from asr_train.audio.specaugment import SpecAugmentConfig, spec_augment
from asr_train.core.batch import Batch, length_mask
from asr_train.core.errors import UserError
from asr_train.core.schema import Range, Share, Whole
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub
from asr_train.models.contract import Origin, StockExport
from asr_train.models.deferred import value_of
from asr_train.models.families import letters
from asr_train.models.families.pretrained import Pretrained, PretrainedConfig
from asr_train.models.heads.base import Head
from asr_train.models.heads.ctc import CtcHead
from asr_train.models.heads.transducer.config import TransducerConfig
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.outputs import Encoded
from asr_train.models.vocabulary import carried_rows
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer

_LEFT_TO_THE_GENERAL = ("add_adapter", "conv_pos_batch_norm", "adapter_attn_dim")


@dataclass(frozen=True)
class Wav2Vec2Config(PretrainedConfig):
    family: str = "wav2vec2"
    pretrained: str = "facebook/wav2vec2-base-960h"
    new_head: bool = False
    freeze_feature_extractor: bool = True
    thaw_step: Whole = 0
    # Over the projected features, of which there are 50 a second.
    specaugment: SpecAugmentConfig = field(default_factory=lambda: SpecAugmentConfig(1, 64, 1.0, 10))
    # The frames a second by which time masks are counted. By default, the model's real rate.
    mask_frame_rate: Annotated[float, Range("a number from 1 to 16000", 1, 16000)] | None = None
    transducer: TransducerConfig = field(default_factory=TransducerConfig, kw_only=True)
    ctc_weight: Share = 1.0

    def __post_init__(self) -> None:
        self.transducer.require_share_of_the_loss(self.ctc_weight)
        if not self.transducer.width and self.ctc_weight != 1:
            raise UserError("model.ctc_weight below 1 needs a transducer. Set model.transducer.width, or remove it.")


def standardised(values: Tensor, lengths: Tensor, epsilon: float) -> Tensor:
    """[rows, channels, time], with a mean of 0 and a variance of 1 over each row's own length, in float32."""
    mask = length_mask(lengths, values.shape[2])[:, None]
    count = lengths[:, None, None]
    values = values.float() * mask
    centred = (values - values.sum(2, keepdim=True) / count) * mask
    return centred * (centred.square().sum(2, keepdim=True) / count + epsilon).rsqrt()


class UnpaddedGroupNorm(nn.Module):
    """The base models normalise their first layer over time. Padding would shift that, which is why stock
    transformers gives them no attention mask, and why its output for a clip depends on the rest of the batch."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.epsilon = norm.eps

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        scaled = torch.addcmul(self.bias[:, None], standardised(values, lengths, self.epsilon), self.weight[:, None])
        return scaled.to(values.dtype)


def _grown(head: nn.Linear, tokenizer: Tokenizer) -> nn.Linear:
    """The tokenizer begins with the head's own characters."""
    old = CharacterTokenizer(tokenizer.pieces()[: head.out_features])
    head.weight, head.bias = (
        nn.Parameter(carried_rows(value_of(each), old, tokenizer)) for each in (head.weight, head.bias)
    )
    head.out_features = len(tokenizer)
    return head


class Wav2Vec2(Pretrained):
    config_class = Wav2Vec2Config
    vocabulary_weights = ("network.lm_head", *TransducerHead.vocabulary_weights)
    longest_clip = 60 * 16_000
    hub_types = ("wav2vec2", "hubert", "wavlm")
    config: Wav2Vec2Config

    def __init__(self, config: Wav2Vec2Config, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer, origin)
        part = hub.Part("network", config.pretrained, origin, config.revision)
        part.require_type(self.hub_types, "model.pretrained")
        if getattr(part.config, "add_adapter", False) or getattr(part.config, "conv_pos_batch_norm", False):
            raise UserError(
                f"{part.source} has an adapter or a batch norm, which this family lacks. Use model=pretrained."
            )
        part.set_dropout(config.dropout)
        part.turn_off_masks()
        if config.new_head:
            part.config.vocab_size = len(tokenizer) + 1
            part.config.pad_token_id = len(tokenizer)
        extractor = part.read("AutoFeatureExtractor")
        self.network: Any = part.network("AutoModelForCTC", new=["lm_head"] * config.new_head)
        self._adopt("network", part, extractor)
        self.width = part.config.hidden_size
        self.standardises_audio = extractor.do_normalize
        self.convolutions = list(zip(part.config.conv_kernel, part.config.conv_stride, strict=True))
        self.mask_frame_rate = config.mask_frame_rate or SAMPLE_RATE / math.prod(part.config.conv_stride)
        extractor_layers = self.network.base_model.feature_extractor.conv_layers
        norm = extractor_layers[0].layer_norm
        if isinstance(norm, nn.GroupNorm):
            extractor_layers[0].layer_norm = UnpaddedGroupNorm(norm)
        layers: list[Any] = self.blocks()
        # WavLM's attention reads its projections' weights without calling them, which would pass adapters by.
        self._add_lora(
            self.network, [each.feed_forward for each in layers] if part.config.model_type == "wavlm" else layers
        )
        output = nn.Linear(self.width, len(tokenizer) + 1) if config.new_head else self.network.lm_head
        self.has_grown = len(tokenizer) > part.config.vocab_size
        if self.has_grown:
            output = _grown(output, tokenizer)
            part.config.vocab_size = self.network.config.vocab_size = len(tokenizer)
        self.network.lm_head = CtcHead.from_linear(output, part.config.pad_token_id).requires_grad_(True)
        extractor_layers.requires_grad_(not config.freeze_feature_extractor)
        self.network.lm_head.coefficient = config.ctc_weight
        self.transducer = None
        if config.transducer.width:
            sizes = (self.width, len(tokenizer) + 1)
            products = self.products_a_sample(self.network)
            self.transducer = TransducerHead(
                config.transducer, *sizes, 1 - config.ctc_weight, config.dropout or 0, products
            )
        if not config.ctc_weight:
            self.network.lm_head = None

    @classmethod
    def own_tokenizer(cls, config: Wav2Vec2Config) -> Tokenizer | None:
        part = hub.Part("network", config.pretrained, Origin(), config.revision)
        part.require_type(cls.hub_types, "model.pretrained")
        if config.new_head:
            return None
        letters.require_ctc_head(part)
        return letters.from_stock(part.read("AutoTokenizer"), part.config.vocab_size, config.pretrained)

    @classmethod
    def runs(cls, hub_config: Any) -> bool:
        return super().runs(hub_config) and not any(getattr(hub_config, key, None) for key in _LEFT_TO_THE_GENERAL)

    def blocks(self) -> list[nn.Module]:
        return list(self.network.base_model.encoder.layers)

    def thaw_steps(self) -> dict[str, int]:
        return {f"network.{self.network.base_model_prefix}": self.config.thaw_step}

    def named_heads(self) -> dict[str, Head]:
        heads = {"transducer": self.transducer, "ctc": self.network.lm_head}
        return {name: head for name, head in heads.items() if head is not None}

    def head_weights(self, head: str) -> list[str]:
        if len(self.named_heads()) > 1:
            return [{"ctc": "network.lm_head"}.get(head, head)]
        return []

    def encode_for_heads(self, batch: Batch) -> Encoded:
        states, frames = self.encode(batch)[:2]
        if self.training and batch.step <= self.config.thaw_step:
            states = states.detach() + 0 * states  # a gradient of zero, since every engine waits for one
        return Encoded(self.network.dropout(states), frames)

    def encode(self, batch: Batch) -> Encoded:
        base = self.network.base_model
        lengths = batch.on_device(batch.lengths)
        frames = self.output_frames(batch.lengths)
        values = batch.waveforms[:, None]
        if self.standardises_audio:
            values = standardised(values, lengths, 1e-7)
        first, *others = base.feature_extractor.conv_layers
        if isinstance(first.layer_norm, UnpaddedGroupNorm):
            kernel, stride = self.convolutions[0]
            values = first.activation(first.layer_norm(first.conv(values), (lengths - kernel) // stride + 1))
        else:
            values = first(values)
        for layer in others:
            values = layer(values)
        projected = base.feature_projection(values.transpose(1, 2))
        states = projected[0] if isinstance(projected, tuple) else projected
        if self.training:
            seeds = [row.seed for row in batch.rows]
            states = spec_augment(states, frames, seeds, self.config.specaugment, frame_rate=self.mask_frame_rate)
        mask = length_mask(batch.on_device(frames), states.shape[1])
        return Encoded(base.encoder(states.clone(), attention_mask=mask)[0], frames)  # it writes to its input

    def output_frames(self, samples: Any) -> Any:
        for kernel, stride in self.convolutions:
            samples = (samples - kernel) // stride + 1
        return samples.clip(0)

    def as_speech_encoder(self) -> Self:
        self.network.lm_head = self.transducer = None
        return self

    def transformers_export(self) -> StockExport:
        return StockExport(
            self.network,
            "AutoModelForCTC",
            self.sources["network"],
            self._save_processor,
            predict=lambda batch: ({}, self.network.lm_head.log_probabilities(self.encode_for_heads(batch))),
            trained_whole=["lm_head"],
            new_vocabulary=self.config.new_head or self.has_grown,
            obstacle="transformers has no class for our transducer"
            if self.transducer
            else letters.obstacle(self.tokenizer),
            revision=self.revisions.get("network"),
        )

    def _save_processor(self, folder: Path) -> None:
        tokenizer = letters.as_stock(self.tokenizer, self.network.lm_head.blank, folder)
        hub.transformers().Wav2Vec2Processor(self.settings["network"][1], tokenizer).save_pretrained(folder)
