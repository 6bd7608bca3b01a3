"""Whisper behind the model contract. Its layers are called from here, since transformers insists on 30 s."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.specaugment import SpecAugmentConfig, spec_augment
from asr_train.core.batch import Batch, length_mask
from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import Generation, Origin, Predictions, Term, token_sums
from asr_train.models.pretrained import Pretrained, PretrainedConfig, cache_argument
from asr_train.models.whisper.features import HOP, log_mel
from asr_train.models.whisper.prefix import Prefixes
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import Tokenizer

SAMPLES_A_FRAME = 2 * HOP
SILENT_FRAMES = 25  # kept after a clip of its real length, since Whisper has always heard silence there


@dataclass(frozen=True)
class WhisperConfig(PretrainedConfig):
    family: str = "whisper"
    pretrained: str = "openai/whisper-tiny"
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    window: Literal["real", "full"] = "real"
    decoding_window: Literal["real", "full"] = "full"
    freeze_encoder: bool = False
    specaugment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)


class Whisper(Pretrained):
    config_class = WhisperConfig
    config: WhisperConfig

    def __init__(self, config: WhisperConfig, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer, origin)
        part = hub.Part("whisper", config.pretrained, origin)
        part.require_type(["whisper"], "model.pretrained")
        part.set_dropout(config.dropout)
        extractor, self.generation = part.read("AutoFeatureExtractor"), part.read("GenerationConfig")
        if not hasattr(self.generation, "no_timestamps_token_id"):
            raise UserError(f"{part.source} has no Whisper tokens in generation_config.json. Copy its base model's.")
        self.prefixes = Prefixes(self.generation, config.language, config.task)
        self.whisper: Any = part.network("AutoModelForSpeechSeq2Seq")
        self._adopt("whisper", part, extractor, self.generation)
        self.filters = torch.from_numpy(extractor.mel_filters).float()  # not a buffer, which an engine might cast
        self.width, self.end = part.config.d_model, part.config.eos_token_id
        self.most_frames, self.most_positions = part.config.max_source_positions, part.config.max_target_positions
        self.longest_clip = self.most_frames * SAMPLES_A_FRAME
        encoder = self.whisper.model.encoder
        self._add_lora(
            self.whisper, list(self.whisper.model.decoder.layers) if config.freeze_encoder else self.blocks()
        )
        (encoder if config.freeze_encoder else encoder.embed_positions).requires_grad_(False)

    @classmethod
    def own_tokenizer(cls, config: WhisperConfig) -> Tokenizer:
        hub.Part("whisper", config.pretrained, Origin()).require_type(["whisper"], "model.pretrained")
        with hub.loading(config.pretrained):
            return PretrainedTokenizer(config.pretrained)

    def blocks(self) -> list[nn.Module]:
        network = self.whisper.model
        return [*network.encoder.layers, *(network.decoder.layers if network.decoder else ())]

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray((samples <= self.longest_clip) & (self.prefixes.length + tokens <= self.most_positions))

    def cost(self, samples: np.ndarray) -> np.ndarray:
        if self.config.window == "real" and (self.training or self.config.decoding_window == "real"):
            return samples + SILENT_FRAMES * SAMPLES_A_FRAME
        return -(-samples // self.longest_clip) * self.longest_clip

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        for task in tasks:
            self.prefixes.task_token(task)
        if (
            None in [self.prefixes.language_token(each) for each in languages]
            and training
            and self.prefixes.multilingual
        ):
            raise UserError("Some utterances have no language, and Whisper is trained with one. Set model.language=en.")

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": batch.token_lengths + self.prefixes.length}

    def losses(self, batch: Batch) -> dict[str, Term]:
        sequences = [[*self.prefixes.of(row.utterance), *row.tokens, self.end] for row in batch.rows]
        inputs = batch.padded([sequence[:-1] for sequence in sequences], self.end)
        logits = self.logits(batch, inputs, real_length=self.config.window == "real")
        sums = token_sums(logits, [sequence[1:] for sequence in sequences], batch)
        return {"attention": Term(sums, 1.0, Predictions(logits, self.counts(batch)["attention"]))}

    def logits(self, batch: Batch, inputs: Tensor, real_length: bool) -> Tensor:
        """[rows, positions] of tokens -> [rows, positions, classes]"""
        return self.whisper.proj_out(self._decode(inputs, *self._encode(batch, real_length)))

    def token_logits(self, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        memory, visible = self._encode(batch, self.config.window == "real")
        prefixes = [self.prefixes.of(batch.rows[owner].utterance) for owner in owners]
        inputs = batch.padded([[*prefix, *each[:-1]] for prefix, each in zip(prefixes, targets, strict=True)], self.end)
        visible = None if visible is None else batch.repeated(visible, owners)
        states = self._decode(inputs, batch.repeated(memory, owners), visible)
        return self.whisper.proj_out(states[:, self.prefixes.length - 1 :])

    def start_generation(self, batch: Batch) -> Generation:
        """As stock transformers does it, with its tokens suppressed."""
        plain, always = self._generation(batch, self.config.decoding_window == "real"), self.generation.suppress_tokens

        def without(logits: Tensor, tokens: list[int] | None) -> Tensor:
            logits[:, tokens or []] = -torch.inf
            return logits

        return plain._replace(
            logits=without(without(plain.logits, self.generation.begin_suppress_tokens), always),
            advance=lambda tokens, parents: without(plain.advance(tokens, parents), always),
        )

    def start_sampling(self, batch: Batch) -> Generation:
        return self._generation(batch, self.config.window == "real")

    def _generation(self, batch: Batch, real_length: bool) -> Generation:
        library, (memory, visible) = hub.transformers(), self._encode(batch, real_length)
        cache = library.EncoderDecoderCache(library.DynamicCache(), library.DynamicCache())

        def logits_after(tokens: Tensor) -> Tensor:
            return self.whisper.proj_out(self._decode(tokens, memory, visible, cache)[:, -1]).float()

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal memory, visible
            if parents is not None:
                cache.reorder_cache(parents)
                # Its keys and values are cached, so only its shape counts.
                memory = memory[:1].expand(len(parents), -1, -1)
                visible = None if visible is None else visible[parents]
            return logits_after(tokens[:, None])

        languages = sorted(set(self.prefixes.languages.values()))
        starts = batch.padded([[self.prefixes.start]] * len(batch.rows), 0)
        heard = logits_after(starts)[:, languages].argmax(1).tolist()
        prefixes = [
            self.prefixes.of(row.utterance, languages[best]) for row, best in zip(batch.rows, heard, strict=True)
        ]
        limits = [self.most_positions - self.prefixes.length] * len(batch.rows)
        return Generation(logits_after(batch.padded(prefixes, 0)[:, 1:]), advance, self.end, limits)

    def _decode(self, tokens: Tensor, memory: Tensor, visible: Tensor | None, cache: Any = None) -> Tensor:
        """[rows, positions] of the tokens that follow those in the cache -> [rows, positions, width]"""
        decoder, done = self.whisper.model.decoder, 0 if cache is None else cache.get_seq_length()
        known = torch.arange(done + tokens.shape[1], device=tokens.device)
        states = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=known[done:])
        states = F.dropout(states, decoder.dropout, self.training)
        causal = (known[done:, None] >= known)[None, None]
        caching = {"use_cache": False} if cache is None else cache_argument(decoder, cache)
        for layer in decoder.layers:
            states = layer(states, causal, memory, encoder_attention_mask=visible, **caching)
        return decoder.layer_norm(states)

    def encode(self, batch: Batch) -> Tensor:
        return self._encode(batch, real_length=True)[0]

    def output_frames(self, samples: Any) -> Any:
        return (-(-samples // SAMPLES_A_FRAME)).clip(max=self.most_frames)

    def keep_encoder_only(self) -> None:
        self.whisper.model.decoder = self.whisper.proj_out = None

    def _encode(self, batch: Batch, real_length: bool) -> tuple[Tensor, Tensor | None]:
        """States [rows, frames, width], and with real lengths the mask [rows, 1, 1, frames] of those to attend to."""
        encoder = self.whisper.model.encoder
        frames = (self.output_frames(batch.lengths) + SILENT_FRAMES).clip(max=self.most_frames)
        # One frame more, so that the convolutions see silence beyond the longest clip as they do beyond the others.
        size = min(int(frames.max()) + 1, self.most_frames) if real_length else self.most_frames
        features = log_mel(batch.waveforms, batch.on_device(self.filters), 2 * size)
        if self.training:
            seeds = [row.seed for row in batch.rows]
            features = spec_augment(features, batch.lengths // HOP, seeds, self.config.specaugment)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features.transpose(1, 2))))).transpose(1, 2)
        states = states + encoder.embed_positions(torch.arange(size, device=states.device))
        states = F.dropout(states, encoder.dropout, self.training)
        visible = length_mask(batch.on_device(frames), size)[:, None, None] if real_length else None
        for layer in encoder.layers:
            states = layer(states, visible)
        return encoder.layer_norm(states), visible
