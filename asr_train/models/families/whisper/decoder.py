"""Whisper's decoder as a head."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models import hub
from asr_train.models.families.pretrained import cache_argument
from asr_train.models.families.whisper.prefix import Prefixes
from asr_train.models.heads.autoregressive import Autoregressive, token_sums
from asr_train.models.heads.hypotheses import HypothesesByRow
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.generation import Generation


def attention_mask(encoded: Encoded, batch: Batch) -> Tensor | None:
    """[rows, 1, 1, frames]: the frames to attend to. None, which allows a faster kernel, if that is all of them."""
    return None if encoded.lengths.min() == encoded.states.shape[1] else encoded.mask(batch)[:, None, None]


class WhisperDecoder(Autoregressive):
    """Its weights are those in the transformers model `network`."""

    def __init__(self, network: Any, generation_config: Any, prefixes: Prefixes) -> None:
        self.network, self.generation_config, self.prefixes = network, generation_config, prefixes
        self.end, self.most_positions = network.config.eos_token_id, network.config.max_target_positions

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(self.prefixes.length + tokens <= self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": batch.token_lengths + self.prefixes.length}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        sequences = [[*self.prefixes.of(row.utterance), *row.tokens, self.end] for row in batch.rows]
        logits = self.logits(encoded, batch, batch.padded([sequence[:-1] for sequence in sequences], self.end))
        sums = token_sums(logits, [sequence[1:] for sequence in sequences], batch)
        return {"attention": Term(sums, 1.0, Predictions(logits, self.counts(batch)["attention"]))}

    def logits(self, encoded: Encoded, batch: Batch, inputs: Tensor) -> Tensor:
        """[rows, positions] of tokens -> [rows, positions, classes]"""
        return self.network.proj_out(self._decode(inputs, encoded.states, attention_mask(encoded, batch)))

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        prefixes = [self.prefixes.of(batch.rows[owner].utterance) for owner in owners]
        inputs = batch.padded([[*prefix, *each[:-1]] for prefix, each in zip(prefixes, targets, strict=True)], self.end)
        repeated = Encoded(batch.repeated(encoded.states, owners), encoded.lengths[list(owners)])
        states = self._decode(inputs, repeated.states, attention_mask(repeated, batch))
        return self.network.proj_out(states[:, self.prefixes.length - 1 :])

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        """With the tokens suppressed that stock transformers suppresses."""
        plain = self.start_sampling(encoded, batch)
        always, at_first = self.generation_config.suppress_tokens, self.generation_config.begin_suppress_tokens

        def without(logits: Tensor, tokens: list[int] | None) -> Tensor:
            logits[:, tokens or []] = -torch.inf
            return logits

        return plain._replace(
            logits=without(without(plain.logits, at_first), always),
            advance=lambda tokens, parents: without(plain.advance(tokens, parents), always),
        )

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        library, memory, visible = hub.transformers(), encoded.states, attention_mask(encoded, batch)
        cache = library.EncoderDecoderCache(library.DynamicCache(), library.DynamicCache())
        hypotheses = HypothesesByRow(len(batch.rows))

        def logits_after(tokens: Tensor) -> Tensor:
            with self._attending_by_row(hypotheses):
                return self.network.proj_out(self._decode(tokens, memory, visible, cache)[:, -1]).float()

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal memory, visible
            if parents is not None:
                rows = hypotheses.follow(parents)
                cache.self_attention_cache.reorder_cache(parents)
                for layer in cache.cross_attention_cache.layers:
                    layer.keys, layer.values = layer.keys[rows], layer.values[rows]
                memory, visible = memory[rows], None if visible is None else visible[rows]
            return logits_after(tokens[:, None])

        # The token after the start token is the language, which serves the rows that name none.
        languages = sorted(set(self.prefixes.languages.values()))
        starts = batch.padded([[self.prefixes.start]] * len(batch.rows), 0)
        heard = logits_after(starts)[:, languages].argmax(1).tolist()
        prefixes = [
            self.prefixes.of(row.utterance, languages[best]) for row, best in zip(batch.rows, heard, strict=True)
        ]
        limits = [self.most_positions - self.prefixes.length] * len(batch.rows)
        return Generation(logits_after(batch.padded(prefixes, 0)[:, 1:]), advance, self.end, limits)

    @contextmanager
    def _attending_by_row(self, hypotheses: HypothesesByRow) -> Iterator[None]:
        def together(_norm: Any, _inputs: Any, queries: Tensor) -> Tensor:
            return hypotheses.together(queries)

        def apart(_attention: Any, _inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return hypotheses.apart(output[0]), *output[1:]

        with ExitStack() as hooks:
            for layer in self.network.model.decoder.layers:
                hooks.enter_context(layer.encoder_attn_layer_norm.register_forward_hook(together))
                hooks.enter_context(layer.encoder_attn.register_forward_hook(apart))
            yield

    def _decode(self, tokens: Tensor, memory: Tensor, visible: Tensor | None, cache: Any = None) -> Tensor:
        """[rows, positions] of the tokens that follow those in the cache -> [rows, positions, width]"""
        decoder, done = self.network.model.decoder, 0 if cache is None else cache.get_seq_length()
        known = torch.arange(done + tokens.shape[1], device=tokens.device)
        states = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=known[done:])
        states = F.dropout(states, decoder.dropout, decoder.training)
        causal = (known[done:, None] >= known)[None, None]
        caching = {"use_cache": False} if cache is None else cache_argument(decoder, cache)
        for layer in decoder.layers:
            states = layer(states, causal, memory, encoder_attention_mask=visible, **caching)
        return decoder.layer_norm(states)
