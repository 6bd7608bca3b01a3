"""Nemotron's streaming transducers, which are trained at all of their latencies and read each chunk once."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import rnnt_loss

from asr_train.audio.features import HOP, WINDOW
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import Utterance
from asr_train.models import hub
from asr_train.models.chunks import ChunkReader
from asr_train.models.contract import PLAIN_REQUEST, Request
from asr_train.models.families.general.features import ClipFeaturiser, ClipInputs
from asr_train.models.families.general.nemotron_encoder import Past, over_a_chunk, over_clips
from asr_train.models.families.general.transducer import PretrainedTransducer
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.heads.base import Head
from asr_train.models.language import AUTO, LanguageRule
from asr_train.models.outputs import Encoded
from asr_train.models.streaming import USUAL_CHUNK_MS, ChunkedSession, StreamSession
from asr_train.search.hypothesis import SearchOptions
from asr_train.text.locales import closest_locale

_FRAMES_BEFORE = 2  # of features, which a chunk computes and drops, since their windows reach outside it


class Nemotron(PretrainedTransducer):
    processor_reader = "AutoProcessor"
    own_inputs = ("decoder_", "num_lookahead_tokens")

    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        encoder = getattr(hub_config, "encoder_config", None)
        if encoder and encoder.model_type == "nemotron_asr_streaming_encoder":
            return super().auto_class_for(hub_config)
        return ""

    @property
    def chunk_sizes(self) -> list[int]:
        """In frames: those that it was trained with."""
        return sorted(lookahead + 1 for lookahead in self.processor.supported_num_lookahead_tokens)

    @property
    def prompts(self) -> dict[str, int]:
        """By language, the number that tells it to the model. Empty if it is told none."""
        return getattr(self.processor, "prompt_dictionary", {})

    @property
    def usual_chunk_ms(self) -> int:
        sizes = self.reader.sizes_in_ms
        return next((size for size in sizes if size >= USUAL_CHUNK_MS), sizes[-1])

    def clips_of(self, batch: Batch) -> list[ClipInputs]:
        """In training, each clip draws a chunk size. The model would get worse at any that was left out."""
        clips = super().clips_of(batch)
        sizes = self.chunk_sizes
        if not self.training:
            sizes = [self.processor.default_num_lookahead_tokens + 1]
        drawn = [sizes[derive_seed(row.seed, "chunk") % len(sizes)] for row in batch.rows]
        return [clip._replace(chunk=chunk) for clip, chunk in zip(clips, drawn, strict=True)]

    def open_stream(self, head: Head, options: SearchOptions, chunk_ms: int) -> StreamSession:
        return ChunkedSession(self.reader, self.head, options, chunk_ms)

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        if not self.prompts:  # else they depend on the language too
            super().keep_frozen_outputs(outputs)

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        inputs, labels = super().stock_inputs(clip, tokens)
        return inputs | {"num_lookahead_tokens": torch.tensor(clip.chunk - 1)}, labels

    def for_the_joiner(self, states: Tensor, prompt_ids: Tensor | None) -> Tensor:
        """[rows, frames, width] from the encoder, and [rows] of languages if it takes them."""
        if prompt_ids is not None:
            told = F.one_hot(prompt_ids, self.network.config.num_prompts).to(states.dtype)
            told = told[:, None].expand(-1, states.shape[1], -1)
            states = self.network.prompt_projector(torch.cat([states, told], 2))
        return self.network.encoder_projector(states)

    def _create_featuriser(self, part: hub.Part) -> ClipFeaturiser:
        if not self.prompts:
            return super()._create_featuriser(part)
        names = [name for name in self.prompts if name != AUTO]
        rule = LanguageRule(partial(closest_locale, names), names)
        self._take_languages(rule, part)
        return _WithLanguage(self.extractor, rule, self.prompts)

    def _build(self, part: hub.Part) -> None:
        super()._build(part)
        self.network.loss_function = partial(_loss_of_one_clip, self.blank)
        self.reader = _Reader(self)

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        features = inputs["input_features"]
        frames = self.output_frames(torch.tensor([clip.samples for clip in clips]))
        sizes = torch.stack([frames, torch.tensor([clip.chunk for clip in clips])])
        sizes = sizes.to(features.device, non_blocking=True)
        states = over_clips(self.speech_encoder, features, inputs["attention_mask"], *sizes)
        return self.for_the_joiner(states, inputs.get("prompt_ids")), frames

    def _request(self) -> Request:
        language = self.languages and self.languages.choose(None)
        if language:
            return PLAIN_REQUEST._replace(options=PLAIN_REQUEST.options | {"language": language})
        return PLAIN_REQUEST

    def _processor_options(self) -> dict[str, Any]:
        names = ("supported_num_lookahead_tokens", "default_num_lookahead_tokens", "prompt_dictionary", "num_prompts")
        return {name: value for name, value in vars(self.processor).items() if name in names}


class _Reader(ChunkReader):
    overlap = (_FRAMES_BEFORE - 1) * HOP + WINDOW // 2

    def __init__(self, model: Nemotron) -> None:
        self.model = model
        self.frame_samples = model.hop
        self.sizes_in_ms = [size * self.frame_ms for size in model.chunk_sizes]

    def chunk_of(self, milliseconds: int) -> int:
        if milliseconds not in self.sizes_in_ms:
            sizes = ", ".join(map(str, self.sizes_in_ms))
            raise UserError(f"This model was not trained for chunks of {milliseconds} ms. Choose one of {sizes}.")
        return super().chunk_of(milliseconds)

    def lead_in(self, samples: np.ndarray) -> np.ndarray:
        return np.zeros(_FRAMES_BEFORE * HOP, np.float32)

    def read(self, chunk: Batch, cache: Past | None) -> tuple[Tensor, Past]:
        (clip,) = self.model.clips_of(chunk)
        inputs = {name: chunk.on_device(value) for name, value in clip.audio.items()}
        frames = (chunk.rows[0].samples - self.overlap) // HOP
        features = inputs["input_features"].narrow(1, _FRAMES_BEFORE, frames)
        states, past = over_a_chunk(self.model.speech_encoder, features, cache)
        return self.model.for_the_joiner(states, inputs.get("prompt_ids")), past

    def masked(self, batch: Batch, chunk: int) -> Encoded:
        clips = [clip._replace(chunk=chunk) for clip in self.model.clips_of(batch)]
        return self.model.encode_together(clips, batch)


class _WithLanguage(ClipFeaturiser):
    def __init__(self, extractor: Any, languages: LanguageRule, prompts: Mapping[str, int]) -> None:
        super().__init__(extractor)
        self.languages = languages
        self.prompts = prompts

    def _inputs(self, samples: np.ndarray, utterance: Utterance) -> ClipInputs:
        clip = super()._inputs(samples, utterance)
        prompt = self.prompts[self.languages.choose(utterance.language) or AUTO]
        return clip._replace(audio=clip.audio | {"prompt_ids": torch.tensor([prompt])})


def _loss_of_one_clip(blank: int, logits: Tensor, labels: Tensor, encoder_outputs: Any) -> Tensor:
    """transformers has none for these models, and ours must be checked against another."""
    frames = encoder_outputs.attention_mask.sum(1).int()
    tokens = torch.tensor([labels.shape[1]], dtype=torch.int32)
    return rnnt_loss(logits[:, : int(frames)].contiguous(), labels.int(), frames, tokens, blank)
