"""Whisper's encoder, and the model as a whole. Its layers are called from here, since transformers insists on 30 s."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.data.window_plan import WindowRules
from asr_train.models import hub
from asr_train.models.contract import Origin, StockExport
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.families.whisper.config import WhisperConfig
from asr_train.models.families.whisper.decoder import WhisperDecoder, attention_mask
from asr_train.models.families.whisper.features import HOP, log_mel
from asr_train.models.families.whisper.prefix import Prefixes
from asr_train.models.families.whisper.targets import Targets
from asr_train.models.families.whisper.timestamps import Timestamps
from asr_train.models.heads.base import Head
from asr_train.models.outputs import Encoded
from asr_train.storage.writing import write_json
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

SAMPLES_A_FRAME = 2 * HOP
SILENT_FRAMES = 25  # kept after a clip of its real length, since Whisper has always heard silence there


class Whisper(Pretrained):
    config_class = WhisperConfig
    hub_types = ("whisper",)
    config: WhisperConfig

    def __init__(self, config: WhisperConfig, tokenizer: Tokenizer, origin: Origin) -> None:
        if config.decodable_targets and isinstance(tokenizer, PretrainedTokenizer):
            tokenizer = tokenizer.with_natural_starts()
        super().__init__(config, tokenizer, origin)
        part = hub.Part("whisper", config.pretrained, origin, config.revision)
        part.require_type(self.hub_types, "model.pretrained")
        part.set_dropout(config.dropout)
        extractor = part.read("AutoFeatureExtractor")
        generation = part.read("GenerationConfig")
        if not hasattr(generation, "no_timestamps_token_id"):
            raise UserError(f"{part.source} has no Whisper tokens in generation_config.json. Copy its base model's.")
        self.prefixes = Prefixes(generation, config.language, config.task, config.language_map or {})
        self.whisper: Any = part.network("AutoModelForSpeechSeq2Seq")
        self._adopt("whisper", part, extractor, generation)
        self.filters = torch.from_numpy(extractor.mel_filters).float()  # not a buffer, which an engine might cast
        self.width = part.config.d_model
        self.most_frames = part.config.max_source_positions
        timestamps = Timestamps(self.prefixes.no_timestamps, part.config.eos_token_id, self.most_frames)
        self.has_timestamps = timestamps.first + timestamps.steps < part.config.vocab_size
        self.reads_windows = self.has_timestamps and config.timestamp_share > 0
        space = tokenizer.plain(" ")[0] if isinstance(tokenizer, PretrainedTokenizer) else -1
        targets = Targets(self.prefixes, timestamps, space, part.config.max_target_positions)
        self.decoder: WhisperDecoder | None = WhisperDecoder(self.whisper, generation, targets, self.reads_windows)
        self._allow(config.allowed_tokens or ())
        self._stood_in_for: set[str] = set()  # the unknown languages that have been warned of
        self.longest_clip = self.most_frames * SAMPLES_A_FRAME
        encoder = self.whisper.model.encoder
        self._add_lora(
            self.whisper, list(self.whisper.model.decoder.layers) if config.freeze_encoder else self.blocks()
        )
        (encoder if config.freeze_encoder else encoder.embed_positions).requires_grad_(False)
        if config.freeze_embeddings:  # trained, those of the timestamps drift, and segments grow long
            self.whisper.model.decoder.embed_tokens.requires_grad_(False)

    @classmethod
    def published_settings(cls, language: str | None) -> dict[str, Any]:
        return {"window": "full", "language": language}

    @classmethod
    def own_tokenizer(cls, config: WhisperConfig) -> Tokenizer:
        part = hub.Part("whisper", config.pretrained, Origin(), config.revision)
        part.require_type(cls.hub_types, "model.pretrained")
        return hub.read_tokenizer(part.place)

    @classmethod
    def needs_language(cls, config: WhisperConfig) -> bool:
        generation = hub.Part("whisper", config.pretrained, Origin(), config.revision).read("GenerationConfig")
        return bool(getattr(generation, "is_multilingual", False))

    def window_rules(self) -> WindowRules | None:
        config = self.config
        shares = config.join_share, config.timestamp_share, config.prompt_share, config.no_speech_share
        if not (self.decoder and any(shares)):
            return None
        if not self.has_timestamps:
            logger.warning("This Whisper model has no timestamp tokens, so it is trained on single clips alone.")
            return None
        splits = config.timestamp_share and config.task == "transcribe"
        tokens = self.decoder.most_positions - self.prefixes.length
        return WindowRules(self.longest_clip, tokens, *shares, config.split_seconds if splits else None)

    def learn_settings(self, target_tokens: Callable[[], set[int | None]], start: dict[str, Any]) -> None:
        if self.decoder and self.config.decodable_targets:
            wanted = {self.decoder.end if token is None else token for token in target_tokens()}
            wanted |= {self.decoder.end} if self.config.no_speech_share and self.has_timestamps else set()
            lifted = self._allow(wanted | set(start.get("allowed_tokens") or ()))
            self.config = replace(self.config, allowed_tokens=sorted({*lifted, *(self.config.allowed_tokens or ())}))
            texts = [repr(self.tokenizer.decode([token])) for token in lifted if token != self.decoder.end]
            if texts:
                shown = ", ".join(texts[:8]) + " and others" * (len(texts) > 8)
                logger.info("The transcripts use %s, which decoding no longer suppresses.", shown)

    def _allow(self, tokens: Collection[int]) -> list[int]:
        """Takes them off the lists that decoding and the exports go by. Returns those that were on one."""
        generation = self.settings["whisper"][2]
        end = self.whisper.config.eos_token_id
        always = generation.suppress_tokens or []
        at_first = generation.begin_suppress_tokens or []
        generation.suppress_tokens = [token for token in always if token not in tokens]
        generation.begin_suppress_tokens = [token for token in at_first if token != end or end not in tokens]
        return [token for token in (*always, *(each for each in at_first if each == end)) if token in tokens]

    def blocks(self) -> list[nn.Module]:
        network = self.whisper.model
        return [*network.encoder.layers, *(network.decoder.layers if network.decoder else ())]

    def named_heads(self) -> dict[str, Head]:
        if self.decoder:
            return {"decoder": self.decoder}
        return {}

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (samples <= self.longest_clip) & super().fits(samples, tokens, repeats)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        samples = samples.clip(max=self.longest_clip) if self.reads_windows else samples  # one window at a time
        if self.config.window == "real" and (self.training or self.config.decoding_window == "real"):
            return samples + SILENT_FRAMES * SAMPLES_A_FRAME
        return -(-samples // self.longest_clip) * self.longest_clip

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        for task in tasks:
            self.prefixes.task_token(task)
        tokens = [self.prefixes.language_token(each) for each in languages]
        unknown = {each for each in languages if each and self.prefixes.known(each) is None} - self._stood_in_for
        for each in sorted(unknown):
            logger.warning("This Whisper model does not know '%s', so %s stands in for it.", each, self.config.language)
        self._stood_in_for |= unknown
        if training and self.prefixes.multilingual and None in tokens:
            raise UserError(
                "Some utterances have no language, and Whisper is trained with one. "
                "Set model.language to the one that they are in, such as en or zh."
            )

    def encode(self, batch: Batch) -> Encoded:
        """For a speech LLM: the frames of the clip itself, without the silence after it."""
        return Encoded(self._encode(batch, "real").states, self.output_frames(batch.lengths))

    def encode_for_heads(self, batch: Batch) -> Encoded:
        return self._encode(batch, self.config.window)

    def encode_for_search(self, batch: Batch, encoded: Encoded | None = None) -> Encoded:
        window = self.config.decoding_window
        if encoded and window == self.config.window:
            return encoded
        return self._encode(batch, window)

    def output_frames(self, samples: Any) -> Any:
        return (-(-samples // SAMPLES_A_FRAME)).clip(max=self.most_frames)

    def as_speech_encoder(self) -> Self:
        self.whisper.model.decoder = self.whisper.proj_out = self.decoder = None
        return self

    def transformers_export(self) -> StockExport:
        def predict(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
            assert self.decoder
            prefixes = torch.tensor([self.prefixes.of(row.utterance) for row in batch.rows])
            logits = self.decoder.logits(self._encode(batch, "full"), batch, prefixes)
            return {"decoder_input_ids": prefixes}, logits.log_softmax(-1)

        source = self.sources["whisper"]
        revision = self.revisions.get("whisper")
        return StockExport(
            self.whisper, "AutoModelForSpeechSeq2Seq", source, self._save_processor, predict, revision=revision
        )

    def _save_processor(self, folder: Path) -> None:
        _, extractor, generation = self.settings["whisper"]
        if self.prefixes.multilingual:
            default = self.prefixes.language_token(None)
            generation.language = next(
                (code for code, token in generation.lang_to_id.items() if token == default), None
            )
            generation.task = self.config.task
            generation.forced_decoder_ids = None
        self.whisper.generation_config = generation
        tokenizer: Any = self.tokenizer
        hub.transformers().WhisperProcessor(extractor, tokenizer.inner).save_pretrained(folder)
        # transformers no longer writes these, but converters and other runtimes open them.
        generation.save_pretrained(folder)
        extractor.to_json_file(folder / "preprocessor_config.json")
        tokenizer.inner.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt
        added = tokenizer.inner.get_added_vocab()
        write_json(
            folder / "added_tokens.json", {piece: n for piece, n in added.items() if n > generation.eos_token_id}
        )

    def _encode(self, batch: Batch, window: str) -> Encoded:
        encoder = self.whisper.model.encoder
        frames = (self.output_frames(batch.lengths) + SILENT_FRAMES).clip(max=self.most_frames)
        if window == "full":
            frames = torch.full_like(frames, self.most_frames)
        # One frame more, so that the convolutions see silence beyond the longest clip as they do beyond the others.
        size = min(int(frames.max()) + 1, self.most_frames)
        features = log_mel(batch.waveforms, batch.on_device(self.filters), 2 * size)
        if self.training:
            seeds = [row.seed for row in batch.rows]
            features = spec_augment(features, batch.lengths // HOP, seeds, self.config.specaugment)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features.transpose(1, 2))))).transpose(1, 2)
        states = states + encoder.embed_positions(torch.arange(size, device=states.device))
        states = F.dropout(states, encoder.dropout, self.training)
        visible = attention_mask(Encoded(states, frames), batch)
        for layer in encoder.layers:
            states = layer(states, visible)
        return Encoded(encoder.layer_norm(states), frames)
