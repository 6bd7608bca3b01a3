"""wav2vec2, HuBERT and WavLM under our CTC head."""

import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch, length_mask
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hf, hub
from asr_train.models.contract import Family, Origin, StockExport
from asr_train.models.families import letters
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.families.wav2vec2.config import Wav2Vec2Config
from asr_train.models.frozen_outputs import FrozenOutputs, is_frozen
from asr_train.models.heads.base import Head
from asr_train.models.heads.ctc import CtcHead
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.layers import standardised
from asr_train.models.outputs import Encoded
from asr_train.models.vocabulary import VocabularyChange
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer

_HUB_TYPES = ("wav2vec2", "hubert", "wavlm")
_LEFT_TO_THE_GENERAL = ("add_adapter", "conv_pos_batch_norm", "adapter_attn_dim")


class UnpaddedGroupNorm(nn.Module):
    """The base models' normalisation over time, which here leaves the padding out.

    Stock transformers counts it, so its output for a clip depends on the rest of the batch.
    """

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.epsilon = norm.eps

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        scaled = torch.addcmul(self.bias[:, None], standardised(values, lengths, self.epsilon), self.weight[:, None])
        return scaled.to(values.dtype)


class Wav2Vec2(Pretrained):
    vocabulary_weights = ("network.lm_head", *TransducerHead.vocabulary_weights)
    longest_clip = 60 * SAMPLE_RATE
    frozen_outputs: FrozenOutputs | None = None
    config: Wav2Vec2Config

    def __init__(self, config: Wav2Vec2Config, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer, origin)
        part = _open_part(config, origin)
        if _has_any(part.config, ("add_adapter", "conv_pos_batch_norm")):
            raise UserError(
                f"{part.source} has an adapter or a batch norm, which this family lacks. Use model=pretrained."
            )
        part.set_dropout(config.dropout)
        part.turn_off_masks()
        new_weights = []
        if config.new_head:
            part.config.vocab_size = len(tokenizer) + 1
            part.config.pad_token_id = len(tokenizer)
            new_weights = ["lm_head"]
        extractor = part.read("AutoFeatureExtractor")
        self.network: Any = part.network("AutoModelForCTC", new=new_weights)
        self._adopt("network", part, extractor)
        self.width = part.config.hidden_size
        self.standardises_audio = extractor.do_normalize
        self.convolutions = list(zip(part.config.conv_kernel, part.config.conv_stride, strict=True))
        self.frame_rate = SAMPLE_RATE / math.prod(part.config.conv_stride)
        extractor_layers = self.network.base_model.feature_extractor.conv_layers
        norm = extractor_layers[0].layer_norm
        if isinstance(norm, nn.GroupNorm):
            extractor_layers[0].layer_norm = UnpaddedGroupNorm(norm)
        adapted: list[Any] = self.blocks()
        if part.config.model_type == "wavlm":
            # Its attention reads the projections' weights without calling them, which would pass adapters by.
            adapted = [layer.feed_forward for layer in adapted]
        self._add_lora(self.network, adapted)
        extractor_layers.requires_grad_(not config.freeze_feature_extractor)
        self.has_grown = len(tokenizer) > part.config.vocab_size
        self.network.lm_head = self._ctc_head(part)
        self.transducer = self._transducer_head()
        if not config.ctc_weight:
            self.network.lm_head = None

    def _ctc_head(self, part: hub.Part) -> CtcHead:
        tokens = len(self.tokenizer)
        output = self.network.lm_head
        if self.config.new_head:
            output = nn.Linear(self.width, tokens + 1)
        if self.has_grown:  # the tokenizer then begins with the head's own characters
            own = CharacterTokenizer(self.tokenizer.pieces()[: output.out_features])
            VocabularyChange(own, self.tokenizer).apply_to(output, {"weight": 0, "bias": 0})
            output.out_features = tokens
            part.config.vocab_size = tokens
            self.network.config.vocab_size = tokens
        head = CtcHead.from_linear(output, part.config.pad_token_id).requires_grad_(True)
        head.coefficient = self.config.ctc_weight
        return head

    def _transducer_head(self) -> TransducerHead | None:
        config = self.config
        if not config.transducer.width:
            return None
        classes = len(self.tokenizer) + 1
        products = self.products_a_sample(self.network)
        dropout = config.dropout or 0
        return TransducerHead(config.transducer, self.width, classes, 1 - config.ctc_weight, dropout, products)

    def blocks(self) -> list[nn.Module]:
        return list(self.network.base_model.encoder.layers)

    def named_heads(self) -> dict[str, Head]:
        heads = {"transducer": self.transducer, "ctc": self.network.lm_head}
        return {name: head for name, head in heads.items() if head is not None}

    def head_weights(self, head: str) -> list[str]:
        if len(self.named_heads()) < 2:
            return []
        if head == "ctc":
            return ["network.lm_head"]
        return [head]

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        if is_frozen(self.network.base_model.feature_extractor):
            self.frozen_outputs = outputs

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        frames = self.output_frames(batch.lengths)
        states = self._projected_features(batch)
        if self.training:
            seeds = [row.seed for row in batch.rows]
            states = spec_augment(states, frames, seeds, self.config.specaugment, frame_rate=self.frame_rate)
        mask = length_mask(batch.on_device(frames), states.shape[1])
        states = self.network.base_model.encoder(states.clone(), attention_mask=mask)[0]  # it writes to its input
        if self.named_heads():
            states = self.network.dropout(states)
        return Encoded(states, frames)

    def _projected_features(self, batch: Batch) -> Tensor:
        """The convolutions' output, as [rows, frames, width]."""
        base = self.network.base_model
        has_frames = bool(self.output_frames(batch.lengths).all())  # a shorter clip cannot be convolved alone
        if self.frozen_outputs and has_frames:
            features = self.frozen_outputs.of(batch, self._convolved)
        else:
            features = self._convolved(batch)
        projected = base.feature_projection(features.states)
        if isinstance(projected, tuple):
            return projected[0]
        return projected

    def _convolved(self, batch: Batch) -> Encoded:
        base = self.network.base_model
        lengths = batch.on_device(batch.lengths)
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
        return Encoded(values.transpose(1, 2), self.output_frames(batch.lengths))

    def output_frames(self, samples: Any) -> Any:
        for kernel, stride in self.convolutions:
            samples = (samples - kernel) // stride + 1
        return samples.clip(0)

    def as_speech_encoder(self) -> Self:
        self.network.lm_head = None
        self.transducer = None
        return self

    def transformers_export(self) -> StockExport:
        def predict(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
            return {}, self.network.lm_head.log_probabilities(self.encode_batch(batch))

        obstacle = letters.obstacle(self.tokenizer)
        if self.transducer:
            obstacle = "transformers has no class for our transducer"
        return StockExport(
            self.network,
            "AutoModelForCTC",
            self.sources["network"],
            self._save_processor,
            predict,
            trained_whole=["lm_head"],
            new_vocabulary=self.config.new_head or self.has_grown,
            obstacle=obstacle,
            revision=self.revisions.get("network"),
        )

    def _save_processor(self, folder: Path) -> None:
        tokenizer = letters.as_stock(self.tokenizer, self.network.lm_head.blank, folder)
        hf.transformers().Wav2Vec2Processor(self.settings["network"][1], tokenizer).save_pretrained(folder)


class Wav2Vec2Family(Family):
    config_class = Wav2Vec2Config

    def create(self, config: Wav2Vec2Config, tokenizer: Tokenizer, origin: Origin) -> Wav2Vec2:
        return Wav2Vec2(config, tokenizer, origin)

    def runs(self, hub_config: Any) -> bool:
        return hub_config.model_type in _HUB_TYPES and not _has_any(hub_config, _LEFT_TO_THE_GENERAL)

    def own_tokenizer(self, config: Wav2Vec2Config) -> Tokenizer | None:
        part = _open_part(config, Origin())
        if config.new_head:
            return None
        letters.require_ctc_head(part)
        return letters.from_stock(part.read("AutoTokenizer"), part.config.vocab_size, config.pretrained)

    def vocabulary_weights(self, config: Wav2Vec2Config) -> tuple[str, ...]:
        return Wav2Vec2.vocabulary_weights


FAMILY = Wav2Vec2Family()


def _open_part(config: Wav2Vec2Config, origin: Origin) -> hub.Part:
    part = hub.Part("network", config.pretrained, origin, config.revision)
    part.require_type(_HUB_TYPES, "model.pretrained")
    return part


def _has_any(hub_config: Any, options: tuple[str, ...]) -> bool:
    return any(vars(hub_config).get(option) for option in options)
