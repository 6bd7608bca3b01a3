"""Parakeet's RNN-T and TDT models, and others that have the same parts."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub
from asr_train.models.families.general.features import ClipInputs
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.families.general.transducer_head import RecurrentTransducer
from asr_train.models.heads.base import Head
from asr_train.text.pretrained_tokenizer import as_stock


class PretrainedTransducer(Framewise):
    auto_classes = ("AutoModelForTDT", "AutoModelForRNNT")

    @property
    def blank(self) -> int:
        return int(self.network.config.blank_token_id)

    @property
    def speech_encoder(self) -> nn.Module:
        return self.network.get_encoder()

    def named_heads(self) -> dict[str, Head]:
        return {"transducer": self.head}

    def blocks(self) -> list[nn.Module]:
        return [*self.layers, *self.head.blocks()]

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        inputs = torch.tensor([[self.blank, *tokens]])
        return {"decoder_input_ids": inputs}, inputs[:, 1:]

    def _build(self, part: hub.Part) -> None:
        super()._build(part)
        self.head = RecurrentTransducer(self.network, self.products_a_sample(self.speech_encoder))
        self.head.frame_seconds = self.hop / SAMPLE_RATE
        if self.config.new_head:  # it is a language model of the old tokens
            self.network.decoder.requires_grad_(True)
        if self.state.new_rows:  # stock decoding must not take a duration for a token
            classes = part.config.vocab_size
            generation = self.network.generation_config
            generation.suppress_tokens = [classes + place for place in range(len(self.head.durations))] or None

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        frames = self.output_frames(torch.tensor([clip.samples for clip in clips]))
        return self.network.get_audio_features(**inputs).pooler_output, frames

    def _set_blank(self, token: int) -> None:
        config = self.network.config
        generation = self.network.generation_config
        config.blank_token_id = token
        config.pad_token_id = token
        generation.decoder_start_token_id = token
        generation.pad_token_id = token
        generation.eos_token_id = None

    def _save_processor(self, folder: Path) -> None:
        options = {}
        if "decoder_type" in inspect.signature(self._processor_class).parameters:
            options["decoder_type"] = "tdt" if self.head.durations else "rnnt"
        self._processor_class(self.extractor, as_stock(self.tokenizer, "<blank>"), **options).save_pretrained(folder)
