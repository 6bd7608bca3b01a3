"""Moonshine's encoder for a padded batch. In transformers, its group norm and its mask both count the padding."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import length_mask
from asr_train.models.families.general.encoder_decoder import PretrainedEncoderDecoder
from asr_train.models.families.general.features import ClipInputs
from asr_train.models.hf import transformers
from asr_train.models.hub import Part
from asr_train.models.layers import standardised


class Moonshine(PretrainedEncoderDecoder):
    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        if hub_config.model_type == "moonshine":
            return super().auto_class_for(hub_config)
        return ""

    def _build(self, part: Part) -> None:
        super()._build(part)
        norm = self.network.get_encoder().groupnorm
        norm.forward = MethodType(_without_padding, norm)

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        encoder = self.network.get_encoder()
        waveforms = inputs[clips[0].main_input]
        device = waveforms.device
        frames = _frames_after(encoder.conv1, torch.tensor([clip.samples for clip in clips]))
        maps = encoder.groupnorm(encoder.conv1(waveforms[:, None]).tanh(), frames.to(device, non_blocking=True))
        for convolution in (encoder.conv2, encoder.conv3):
            maps = F.gelu(convolution(maps))
            frames = _frames_after(convolution, frames)
        states = maps.mT
        is_real = length_mask(frames.to(device, non_blocking=True), states.shape[1])
        mask = transformers().masking_utils.create_bidirectional_mask(encoder.config, states, is_real)
        positions = torch.arange(states.shape[1], device=device)[None]
        angles = encoder.rotary_emb(states, position_ids=positions)
        for layer in encoder.layers:
            states = layer(states, attention_mask=mask, position_ids=positions, position_embeddings=angles)
        return encoder.layer_norm(states), frames


def _frames_after(convolution: Any, frames: Tensor) -> Tensor:
    return (frames - convolution.kernel_size[0]) // convolution.stride[0] + 1


def _without_padding(norm: Any, maps: Tensor, frames: Tensor | None = None) -> Tensor:
    """The norm's `forward`. Its one group has all channels of [rows, channels, frames]."""
    if frames is None:
        return type(norm).forward(norm, maps)
    channels = maps.shape[1]
    frame_by_frame = maps.mT.flatten(1)[:, None]
    normalised = standardised(frame_by_frame, frames * channels, norm.eps).view(len(maps), -1, channels)
    return torch.addcmul(norm.bias, normalised, norm.weight).mT.to(maps.dtype)
