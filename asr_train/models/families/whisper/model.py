"""Whisper's features, encoder and family. We call its layers, since transformers insists on 30 s."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.rounded_shapes import power_spectra
from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, some
from asr_train.core.windows import WindowRules
from asr_train.models import hf, hub
from asr_train.models.contract import Family, Origin, StockExport
from asr_train.models.cpu_products import OneDnnAttention
from asr_train.models.detection import PREFERENCE
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.families.whisper.config import WhisperConfig, WhisperState
from asr_train.models.families.whisper.decoder import WhisperDecoder, attention_mask
from asr_train.models.families.whisper.new_tokens import EMBEDDINGS, has_fixed_rows, start_new_tokens, train_new_tokens
from asr_train.models.families.whisper.padding import (
    SINKS,
    STRETCHES,
    accept_padding,
    attention_biases,
    find_sinks,
    sparse_row,
    with_padding,
)
from asr_train.models.families.whisper.prefix import Prefixes, is_multilingual, stated_language
from asr_train.models.families.whisper.targets import Targets, Timestamps
from asr_train.models.frozen_outputs import FrozenOutputs, is_frozen
from asr_train.models.heads.base import Head
from asr_train.models.outputs import Encoded, stacked
from asr_train.storage.writing import write_json
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

FFT_SIZE = 400
HOP = 160
SAMPLES_A_FRAME = 2 * HOP
SILENT_FRAMES = 25  # kept after a clip of its real length, since Whisper has always heard silence there
_COPIES_OF_LOGITS = 4  # that a step of a search holds


def log_mel(waveforms: Tensor, filters: Tensor, frames: int) -> Tensor:
    """Whisper's features of each clip followed by silence: [rows, samples] -> [rows, frames, bins] in float32."""
    with torch.autocast("cpu" if waveforms.is_cpu else "cuda", enabled=False):
        padded = F.pad(waveforms, (0, frames * HOP - waveforms.shape[1]))
        window = torch.hann_window(FFT_SIZE, device=waveforms.device)
        if padded.is_cpu:
            power = torch.stft(padded, FFT_SIZE, HOP, window=window, return_complex=True)[..., :-1].abs().square().mT
        else:  # the same, with few shapes of FFT
            centred = F.pad(padded, (FFT_SIZE // 2, FFT_SIZE // 2), "reflect")
            power = power_spectra(centred.unfold(1, FFT_SIZE, HOP)[:, :-1] * window)
        levels = (power @ filters).clamp_min(1e-10).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class Whisper(Pretrained):
    vocabulary_weights = tuple(f"whisper.{name}" for name in EMBEDDINGS)
    state_class = WhisperState
    frozen_outputs: FrozenOutputs | None = None
    config: WhisperConfig
    state: WhisperState
    tokenizer: PretrainedTokenizer

    def __init__(self, config: WhisperConfig, tokenizer: PretrainedTokenizer, origin: Origin) -> None:
        if config.decodable_targets:
            tokenizer = tokenizer.with_natural_starts()
        super().__init__(config, tokenizer, origin)
        part = _open_part(config, origin)
        part.set_dropout(config.dropout)
        extractor = part.read("AutoFeatureExtractor")
        generation = part.read("GenerationConfig")
        if "no_timestamps_token_id" not in vars(generation):
            raise UserError(f"{part.source} has no Whisper tokens in generation_config.json. Copy its base model's.")
        self.prefixes = Prefixes(generation, config.task, config.language_map or {})
        self.languages = self.prefixes.languages
        if not (config.language or self.language_state.language):
            stated = stated_language(generation)
            self.language_state = replace(
                self.language_state, language=stated.language, language_is_prior=stated.language_is_prior
            )
        self.set_language_state(self.language_state)
        self.whisper: Any = part.network("AutoModelForSpeechSeq2Seq")
        if part.has_weights:
            self.state = replace(self.state, new_tokens=start_new_tokens(self.whisper, part, tokenizer))
        self._adopt("whisper", part, extractor, generation)
        self.filters = torch.from_numpy(extractor.mel_filters).float()  # not a buffer, which an engine might cast
        self.width = part.config.d_model
        self.most_frames = part.config.max_source_positions
        timestamps = Timestamps(self.prefixes.no_timestamps, part.config.eos_token_id, self.most_frames)
        self.has_timestamps = timestamps.first + timestamps.steps < part.config.vocab_size
        self.reads_windows = self.has_timestamps and config.timestamp_share > 0
        space = tokenizer.plain(" ")[0]
        targets = Targets(self.prefixes, timestamps, space, part.config.max_target_positions)
        self.decoder: WhisperDecoder | None = WhisperDecoder(self.whisper, generation, targets, self.reads_windows)
        self._allow(self.state.allowed_tokens)
        self.longest_clip = self.most_frames * SAMPLES_A_FRAME
        self.search_window: str = config.decoding_window
        self.window: str = config.window
        if config.window == "sparse" and config.decoding_window == "real":  # there is no padding to stand for
            self.window = "real"
        self.shares_encoding = self.window == self.search_window
        self.has_usual_input = self.window != "real"
        accept_padding(self.whisper.model.encoder.layers[0])
        self._choose_what_is_trained()

    def _choose_what_is_trained(self) -> None:
        network = self.whisper.model
        if self.config.freeze_encoder:
            self._add_lora(self.whisper, list(network.decoder.layers))
            network.encoder.requires_grad_(False)
        else:
            self._add_lora(self.whisper, self.blocks())
            network.encoder.embed_positions.requires_grad_(False)
        if self.config.freeze_embeddings:  # trained, those of the timestamps drift, and segments grow long
            network.decoder.embed_tokens.requires_grad_(False)
        train_new_tokens(self.whisper, self.state.new_tokens)

    def decays(self, weight: str) -> bool:
        return not (weight in self.vocabulary_weights and has_fixed_rows(self.whisper))

    def window_rules(self) -> WindowRules | None:
        config = self.config
        shares = (config.join_share, config.timestamp_share, config.prompt_share, config.no_speech_share)
        if not (self.decoder and any(shares)):
            return None
        if not self.has_timestamps:
            logger.warning("This Whisper model has no timestamp tokens, so it is trained on single clips alone.")
            return None
        split_seconds = None
        if config.timestamp_share and self.prefixes.default_task == "transcribe":
            split_seconds = config.split_seconds
        tokens = self.decoder.most_positions - self.prefixes.length
        return WindowRules(self.longest_clip, tokens, *shares, split_seconds)

    def calibrate(self, device: torch.device) -> None:
        if self.window == "sparse":
            self.state = replace(self.state, sinks=find_sinks(self.whisper.model.encoder, device))

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        if is_frozen(self.whisper.model.encoder):
            self.frozen_outputs = outputs

    def decode_roughly(self) -> None:
        if self.window == "sparse":
            self.search_window = "sparse"

    def learn_state(self, target_tokens: Callable[[], set[int | None]], start: Mapping[str, Any]) -> None:
        """Lets decoding write every token that the targets hold."""
        if not self.config.decodable_targets:
            return
        used = target_tokens()
        end = self.whisper.config.eos_token_id
        wanted = {token for token in used if token is not None}
        wanted.update(start.get("allowed_tokens", ()))
        has_empty_targets = None in used or (self.config.no_speech_share and self.has_timestamps)
        if has_empty_targets:
            wanted.add(end)
        lifted = self._allow(wanted)
        self.state = replace(self.state, allowed_tokens=sorted({*lifted, *self.state.allowed_tokens}))
        texts = [repr(self.tokenizer.decode([token])) for token in lifted if token != end]
        if texts:
            logger.info("The transcripts use %s, which decoding no longer suppresses.", some(texts, 8))

    def _allow(self, tokens: Collection[int]) -> list[int]:
        """Takes tokens off the lists that decoding and the exports go by. Returns those that were on one."""
        generation = self.settings["whisper"][2]
        end = self.whisper.config.eos_token_id
        always = generation.suppress_tokens or []
        at_first = generation.begin_suppress_tokens or []
        lifted = [token for token in always if token in tokens]
        if end in tokens and end in at_first:
            at_first = [token for token in at_first if token != end]
            lifted.append(end)
        generation.suppress_tokens = [token for token in always if token not in tokens]
        generation.begin_suppress_tokens = at_first
        return lifted

    def blocks(self) -> list[nn.Module]:
        network = self.whisper.model
        blocks = list(network.encoder.layers)
        if network.decoder:
            blocks += network.decoder.layers
        return blocks

    def named_heads(self) -> dict[str, Head]:
        if self.decoder:
            return {"decoder": self.decoder}
        return {}

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (samples <= self.longest_clip) & super().fits(samples, tokens, repeats)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        window = self.window if self.training else self.search_window
        if window == "real":
            return samples + SILENT_FRAMES * SAMPLES_A_FRAME
        if window == "sparse":
            return samples + (SILENT_FRAMES + SINKS + STRETCHES) * SAMPLES_A_FRAME
        return -(-samples // self.longest_clip) * self.longest_clip

    def decoding_bytes(self, hypotheses: int) -> float:
        config = self.whisper.config
        keys_and_values = 2 * config.decoder_layers * self.width
        of_the_encoder = 2 * config.encoder_ffn_dim + 4 * self.width  # at its peak, which is over before the search
        of_a_window = self.most_frames * max(of_the_encoder, keys_and_values + self.width)
        of_a_hypothesis = config.max_target_positions * keys_and_values + _COPIES_OF_LOGITS * config.vocab_size
        return torch.float32.itemsize * (of_a_window + hypotheses * of_a_hypothesis) / self.longest_clip

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        for task in tasks:
            self.prefixes.task_token(task)
        self.prefixes.languages.check(languages, training)

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        if not self.decoder:  # a speech LLM takes the frames of the clip itself, without the silence after it
            return Encoded(self._encode_or_recall(batch, "real").states, self.output_frames(batch.lengths))
        if for_search:
            return self._encode_or_recall(batch, self.search_window)
        return self._encode_or_recall(batch, self.window)

    def encode_briefly(self, batch: Batch) -> Encoded:
        if self.state.sinks:
            return self._encode(batch, "sparse")
        return self._encode(batch, "real")

    def language_scores(self, batch: Batch, encoded: Encoded) -> list[dict[str, float]]:
        assert self.decoder
        starts = batch.padded([[self.prefixes.start]] * len(batch.rows), 0)
        return self.prefixes.language_scores(self.decoder.logits(encoded, batch, starts)[:, 0])

    def output_frames(self, samples: Any) -> Any:
        return (-(-samples // SAMPLES_A_FRAME)).clip(max=self.most_frames)

    def as_speech_encoder(self) -> Self:
        self.whisper.model.decoder = None
        self.whisper.proj_out = None
        self.decoder = None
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
            self.whisper,
            "AutoModelForSpeechSeq2Seq",
            source,
            self._save_processor,
            predict,
            new_vocabulary=bool(self.state.new_tokens),
            revision=revision,
        )

    def _save_processor(self, folder: Path) -> None:
        _, extractor, generation = self.settings["whisper"]
        if self.prefixes.multilingual:
            preferred = self.prefixes.languages.preferred
            code = self.prefixes.languages.choose(None)
            generation.language = None
            if code and not preferred:
                generation.language = f"<|{code}|>"
            generation.preferred_language = preferred
            generation.language_preference = PREFERENCE
            generation.task = self.prefixes.default_task
            generation.forced_decoder_ids = None
        self.whisper.generation_config = generation
        tokenizer = self.tokenizer.inner
        hf.transformers().WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
        # transformers no longer writes these, but converters and other runtimes open them.
        generation.save_pretrained(folder)
        extractor.to_json_file(folder / "preprocessor_config.json")
        tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt
        end = generation.eos_token_id
        added = {piece: token for piece, token in tokenizer.get_added_vocab().items() if token > end}
        write_json(folder / "added_tokens.json", added)

    def _encode(self, batch: Batch, window: str) -> Encoded:
        encoder = self.whisper.model.encoder
        frames = (self.output_frames(batch.lengths) + SILENT_FRAMES).clip(max=self.most_frames)
        if window == "full" or (window == "sparse" and not self.state.sinks):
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
        if window == "sparse" and self.state.sinks:
            return self._encode_sparsely(states, frames.tolist(), batch)
        visible = attention_mask(Encoded(states, frames), batch)
        for layer in encoder.layers:
            states = layer(states, visible)
        return Encoded(encoder.layer_norm(states), frames)

    def _encode_or_recall(self, batch: Batch, window: str) -> Encoded:
        if self.frozen_outputs and not self._encodes_at_random:
            return self.frozen_outputs.of(batch, partial(self._encode, window=window), window)
        if window == "full" and batch.waveforms.is_cpu and not torch.is_grad_enabled():
            # One full window keeps a CPU busy, and several would no longer fit in its cache.
            with OneDnnAttention():
                return stacked([self._encode(batch.select([place]), window) for place in range(len(batch.rows))])
        return self._encode(batch, window)

    @property
    def _encodes_at_random(self) -> bool:
        config = self.whisper.config
        has_dropout = config.dropout or config.attention_dropout or config.activation_dropout
        return self.training and bool(has_dropout or self.config.specaugment.has_an_effect)

    def _encode_sparsely(self, states: Tensor, frames: list[int], batch: Batch) -> Encoded:
        encoder = self.whisper.model.encoder
        rows = [sparse_row(own, self.most_frames, self.state.sinks) for own in frames]
        states, padding = with_padding(encoder, states, frames, rows, batch)
        biases = attention_biases(rows, states.shape[1], batch)
        first, *others = encoder.layers
        states = first(states, biases, padding=padding)
        for layer in others:
            states = layer(states, biases)
        return Encoded(encoder.layer_norm(states), torch.tensor([len(row.places) for row in rows]), prompts=rows)


class WhisperFamily(Family):
    config_class = WhisperConfig

    def create(self, config: WhisperConfig, tokenizer: Tokenizer, origin: Origin) -> Whisper:
        if not isinstance(tokenizer, PretrainedTokenizer):
            raise UserError("Whisper works only with its own tokenizer. Restore the model's folder tokenizer/.")
        return Whisper(config, tokenizer, origin)

    def runs(self, hub_config: Any) -> bool:
        return bool(hub_config.model_type == "whisper")

    def published_settings(self) -> dict[str, Any]:
        return {"window": "full"}

    def own_tokenizer(self, config: WhisperConfig) -> Tokenizer:
        return _open_part(config, Origin()).tokenizer(leading_space=True)

    def vocabulary_weights(self, config: WhisperConfig) -> tuple[str, ...]:
        return Whisper.vocabulary_weights

    def needs_language(self, config: WhisperConfig) -> bool:
        return is_multilingual(_open_part(config, Origin()).read("GenerationConfig"))


FAMILY = WhisperFamily()


def _open_part(config: WhisperConfig, origin: Origin) -> hub.Part:
    part = hub.Part("whisper", config.pretrained, origin, config.revision)
    part.require_type(["whisper"], "model.pretrained")
    return part
