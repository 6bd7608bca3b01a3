"""Whisper's graphs for sherpa-onnx, and for onnx-asr and transformers.js.

Those runtimes take the likeliest token as it is. So the graphs suppress tokens, and lean to the model's language.
"""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.export.base import ExportRequest
from asr_train.export.tracing import GraphWriter
from asr_train.models.detection import preference_for
from asr_train.models.families.whisper.model import Whisper, log_mel
from asr_train.models.peft_adapters import merge_lora

Pair = tuple[Tensor, Tensor]  # keys and values, each [rows, positions, width]
# Takes a layer's number with the keys and values of the new tokens. Gives all that the layer attends to.
Remember = Callable[[int, Tensor, Tensor], Pair]

_NEVER = -1e4
_RANGE = 2.0  # of Whisper's features, below their peak
_LOWEST = -1.5
_TRACED_TOKENS = 3
_PLACES = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")


class WhisperGraphs(GraphWriter):
    def __init__(self, request: ExportRequest, folder: Path, extra: str) -> None:
        super().__init__(folder, extra, request.options.int8)
        assert isinstance(request.model, Whisper)
        self.model = request.model
        self.config = self.model.whisper.config
        merge_lora(self.model)
        self._random = torch.Generator().manual_seed(0)

    def rounds_inputs(self, graph: str) -> bool:
        """A few of the encoder's states are very large, and would leave few levels for their neighbours."""
        return not graph.startswith("encoder")

    def write_for_sherpa(self, metadata: dict[str, Any]) -> None:
        config = self.config

        def features(batch: Batch) -> dict[str, Tensor]:
            frames = min(batch.waveforms.shape[1] // 160 + 7, 2 * config.max_source_positions - 1)
            return {"mel": self._features(batch)[:, :, :frames].contiguous()}

        def state(batch: Batch) -> dict[str, Tensor]:
            layers_and_rows = (config.decoder_layers, len(batch.rows))
            inputs = {"tokens": self._tokens(batch)}
            for name in ("in_n_layer_self_k_cache", "in_n_layer_self_v_cache"):
                inputs[name] = self._noise(*layers_and_rows, config.max_target_positions, config.d_model)
            for name in ("n_layer_cross_k", "n_layer_cross_v"):
                inputs[name] = self._noise(*layers_and_rows, config.max_source_positions, config.d_model)
            return inputs | {"offset": torch.tensor([len(batch.rows)])}

        crossed = ["n_layer_cross_k", "n_layer_cross_v"]
        self.write("encoder", _EncoderForSherpa(self.model), features, [(0, 2)], crossed, metadata)
        outputs = ["logits", "out_n_layer_self_k_cache", "out_n_layer_self_v_cache"]
        self.write("decoder", _StepForSherpa(self.model), state, [(0, 1), *[(1,)] * 4, ()], outputs)

    def write_merged(self, encoder: str, decoder: str) -> None:
        """The layout of Optimum, whose one decoder has a branch for the first step and another for the later ones."""
        config = self.config
        heads = config.decoder_attention_heads
        names = [f"{layer}.{place}" for layer in range(config.decoder_layers) for place in _PLACES]

        def features(batch: Batch) -> dict[str, Tensor]:
            return {"input_features": self._features(batch)}

        def state(batch: Batch) -> dict[str, Tensor]:
            rows = len(batch.rows)
            inputs = {"input_ids": self._tokens(batch), "encoder_hidden_states": self._noise(rows, 7, config.d_model)}
            for name in names:
                positions = 7 if "encoder" in name else rows + 3
                inputs[f"past_key_values.{name}"] = self._noise(rows, heads, positions, config.d_model // heads)
            return inputs

        self.write(encoder, _Encoder(self.model), features, [(0,)], ["last_hidden_state"])
        free = [(0, 1), (0, 1), *[(0, 2)] * len(names)]
        outputs = ["logits", *(f"present.{name}" for name in names)]
        branches = (_FirstStep(self.model), _LaterStep(self.model))
        self.write_branches(decoder, branches, "use_cache_branch", state, free, outputs)

    def _features(self, batch: Batch) -> Tensor:
        return log_mel(batch.waveforms, self.model.filters, 2 * self.model.most_frames).mT.contiguous()

    def _tokens(self, batch: Batch) -> Tensor:
        rows = len(batch.rows)
        return torch.randint(
            self.config.eos_token_id, (rows, 1 if rows == 1 else _TRACED_TOKENS + rows), generator=self._random
        )

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)


class _Encoder(nn.Module):
    def __init__(self, model: Whisper) -> None:
        super().__init__()
        self.encoder = model.whisper.model.encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


class _EncoderForSherpa(_Encoder):
    def __init__(self, model: Whisper) -> None:
        super().__init__(model)
        self.decoder = _Decoder(model)
        self.frames = 2 * model.most_frames

    def forward(self, features: Tensor) -> Any:
        """sherpa-onnx ends a clip with some frames of zeros. Whisper knows a whole window, filled with silence."""
        padded = torch.cat([features, features.new_zeros(*features.shape[:2], self.frames)], 2)[:, :, : self.frames]
        is_padding = (padded == 0).all(1, keepdim=True)
        peak = padded.masked_fill(is_padding, _LOWEST).amax((1, 2), keepdim=True)
        states = super().forward(torch.where(is_padding, (peak - _RANGE).clamp_min(_LOWEST), padded))
        keys, values = zip(*self.decoder.of_the_audio(states), strict=True)
        return torch.stack(keys), torch.stack(values)


class _Decoder(nn.Module):
    def __init__(self, model: Whisper) -> None:
        super().__init__()
        self.decoder = model.whisper.model.decoder
        self.output = model.whisper.proj_out
        self.heads = model.whisper.config.decoder_attention_heads
        self.start = model.prefixes.start
        self.before_the_text = model.prefixes.no_timestamps
        self.biases = _biases(model)

    def of_the_audio(self, states: Tensor) -> list[Pair]:
        return [(layer.encoder_attn.k_proj(states), layer.encoder_attn.v_proj(states)) for layer in self.decoder.layers]

    def logits(self, tokens: Tensor, positions: Tensor, remember: Remember, audio: list[Pair]) -> Tensor:
        states = self.decoder.embed_tokens(tokens) + self.decoder.embed_positions.weight[positions]
        for number, layer in enumerate(self.decoder.layers):
            normed = layer.self_attn_layer_norm(states)
            keys, values = remember(number, layer.self_attn.k_proj(normed), layer.self_attn.v_proj(normed))
            is_later = torch.arange(keys.shape[-2]) > positions[:, None]
            states = states + self._attend(layer.self_attn, normed, keys, values, is_later * _NEVER)
            states = states + self._attend(layer.encoder_attn, layer.encoder_attn_layer_norm(states), *audio[number])
            states = states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        kinds = (tokens == self.before_the_text).long() + 2 * (tokens == self.start).long()
        return F.linear(self.decoder.layer_norm(states), self.output.weight) + self.biases[kinds]

    def by_head(self, states: Tensor) -> Tensor:
        """[rows, positions, width] -> [rows, heads, positions, width of a head], unless it is so already"""
        if states.ndim == 4:
            return states
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _attend(
        self, attention: Any, states: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        scores = self.by_head(attention.q_proj(states) * attention.scaling) @ self.by_head(keys).mT
        if bias is not None:
            scores = scores + bias
        return attention.out_proj((scores.softmax(3) @ self.by_head(values)).transpose(1, 2).flatten(2))


def _biases(model: Whisper) -> Tensor:
    """[3, classes]: what is added to the logits within the text, before it, and where the language is due."""
    assert model.decoder
    assert model.languages
    generation = model.decoder.generation_config
    biases = torch.zeros(3, model.whisper.config.vocab_size)
    biases[:, generation.suppress_tokens or []] = _NEVER
    biases[1, generation.begin_suppress_tokens or []] = _NEVER
    if model.prefixes.multilingual:
        tokens = model.prefixes.tokens
        bonus = preference_for(model.languages.preferred)
        fixed = None if bonus else model.languages.choose(None)
        biases[2] = _NEVER
        for code in [fixed] if fixed else tokens:
            biases[2, tokens[code]] = bonus.get(code, 0.0)
    return biases


class _StepForSherpa(_Decoder):
    def forward(
        self, tokens: Tensor, keys: Tensor, values: Tensor, audio_keys: Tensor, audio_values: Tensor, offset: Tensor
    ) -> tuple[Tensor, ...]:
        """The caches are [layers, rows, positions, width], and `offset` of their positions are filled."""
        positions = offset + torch.arange(tokens.shape[1])
        caches = []

        def remember(layer: int, new_keys: Tensor, new_values: Tensor) -> Pair:
            places = positions[None, :, None].expand_as(new_keys)
            caches.append((keys[layer].scatter(1, places, new_keys), values[layer].scatter(1, places, new_values)))
            return caches[-1]

        logits = self.logits(tokens, positions, remember, list(zip(audio_keys, audio_values, strict=True)))
        return logits, *(torch.stack(each) for each in zip(*caches, strict=True))


class _FirstStep(_Decoder):
    def forward(self, tokens: Tensor, states: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        audio = [(self.by_head(keys), self.by_head(values)) for keys, values in self.of_the_audio(states)]
        caches = []

        def remember(layer: int, keys: Tensor, values: Tensor) -> Pair:
            caches.append((self.by_head(keys), self.by_head(values), *audio[layer]))
            return keys, values

        logits = self.logits(tokens, torch.arange(tokens.shape[1]), remember, audio)
        return logits, *chain.from_iterable(caches)


class _LaterStep(_Decoder):
    def forward(self, tokens: Tensor, _: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        """The audio's keys and values come back empty, which tells a runtime to keep those that it has."""
        audio = list(zip(past[2::4], past[3::4], strict=True))
        caches = []

        def remember(layer: int, keys: Tensor, values: Tensor) -> Pair:
            keys = torch.cat([past[4 * layer], self.by_head(keys)], 2)
            values = torch.cat([past[4 * layer + 1], self.by_head(values)], 2)
            caches.append((keys, values, *(each[:0] for each in audio[layer])))
            return keys, values

        logits = self.logits(tokens, past[0].shape[2] + torch.arange(tokens.shape[1]), remember, audio)
        return logits, *chain.from_iterable(caches)
