"""Whisper's decoder as a head."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.audio.levels import quiet_frames
from asr_train.core.batch import Batch, TimedTokens
from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.families.whisper.alignment import AlignmentHeads, attention_weights
from asr_train.models.families.whisper.targets import Targets
from asr_train.models.heads.autoregressive import Autoregressive, token_sums
from asr_train.models.heads.hypotheses import HypothesesByRow
from asr_train.models.heads.window_reader import WindowProbe, WindowReader
from asr_train.models.hub import cache_argument
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.attention_times import attended_words
from asr_train.search.generation import Generation
from asr_train.search.guards import ending_loops, loop_period, with_rules
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.text.tokenizers import Tokenizer


def attention_mask(encoded: Encoded, batch: Batch) -> Tensor | None:
    """[rows, 1, 1, frames]: the frames to attend to. None, which allows a faster kernel, if that is all of them."""
    if encoded.lengths.min() == encoded.states.shape[1]:
        return None
    return encoded.mask(batch)[:, None, None]


def _is_timed(batch: Batch) -> bool:
    """In a search, all rows are alike in this."""
    return any(row.window and row.window.timed for row in batch.rows)


class WhisperDecoder(Autoregressive, WindowReader):
    """Its weights are those in the transformers model `network`."""

    times_words = True
    prompt: Sequence[int] = ()  # before the start token, in a search

    def __init__(self, network: Any, generation_config: Any, targets: Targets, reads_windows: bool) -> None:
        self.network = network
        self.generation_config = generation_config
        self.targets = targets
        self.prefixes = targets.prefixes
        self.timestamps = targets.timestamps
        self.reads_windows = reads_windows
        self.end = network.config.eos_token_id
        self.most_positions = network.config.max_target_positions
        self.alignment_heads = AlignmentHeads(network, getattr(generation_config, "alignment_heads", None))

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(self.prefixes.length + tokens <= self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": torch.tensor([len(self.targets.of(row).outputs) for row in batch.rows])}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        inputs, outputs, may_be_split = zip(*map(self.targets.of, batch.rows), strict=True)
        states = self._decode(batch.padded(inputs, self.end), encoded.states, attention_mask(encoded, batch))
        scored = [range(len(given) - len(wanted), len(given)) for given, wanted in zip(inputs, outputs, strict=True)]
        if any(places.start for places in scored):  # prompts need no logits, which cost more than the layers do
            states = states.take_along_dim(batch.padded(scored, 0)[:, :, None], 1)
        logits = self.network.proj_out(states)
        if any(map(any, may_be_split)):  # there the text competes only with other text
            is_time = torch.arange(logits.shape[2], device=logits.device) >= self.timestamps.first
            logits = logits.masked_fill(batch.padded(may_be_split, False).bool()[:, :, None] & is_time, -1e4)
        lengths = torch.tensor([len(each) for each in outputs])
        return {"attention": Term(token_sums(logits, list(outputs), batch), 1.0, Predictions(logits, lengths))}

    def logits(self, encoded: Encoded, batch: Batch, inputs: Tensor) -> Tensor:
        """[rows, positions] of tokens -> [rows, positions, classes]"""
        return self.network.proj_out(self._decode(inputs, encoded.states, attention_mask(encoded, batch)))

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        prefixes = [self.prefixes.of(batch.rows[owner].utterance) for owner in owners]
        inputs = batch.padded([[*prefix, *each[:-1]] for prefix, each in zip(prefixes, targets, strict=True)], self.end)
        repeated = Encoded(batch.repeated(encoded.states, owners), encoded.lengths[list(owners)])
        states = self._decode(inputs, repeated.states, attention_mask(repeated, batch))
        return self.network.proj_out(states[:, self.prefixes.length - 1 :])

    def prompted(self, hotwords: Sequence[str], tokenizer: Tokenizer) -> Self:
        """The phrases stand where the text before the audio would."""
        tokens = tokenizer.encode_following(", ".join(hotwords))
        most = self.most_positions // 2 - 1
        if len(tokens) > most:
            raise UserError(
                f"The {len(hotwords)} hotwords make {len(tokens)} tokens, and Whisper's prompt holds {most}. "
                "Keep those that matter most."
            )
        other = copy.copy(self)
        other.prompt = [self.timestamps.start_of_earlier, *tokens]
        return other

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        """With the tokens suppressed that stock transformers suppresses."""
        plain = self.start_sampling(encoded, batch)
        always = self.generation_config.suppress_tokens
        at_first = self.generation_config.begin_suppress_tokens

        def without(logits: Tensor, tokens: list[int] | None) -> Tensor:
            logits[:, tokens or []] = -torch.inf
            return logits

        generation = plain._replace(
            logits=without(without(plain.logits, at_first), always),
            advance=lambda tokens, parents: without(plain.advance(tokens, parents), always),
        )
        rules = [self.timestamps.rule] if _is_timed(batch) else []
        if self.reads_windows:
            return with_rules(generation, [*rules, ending_loops(self.end)])
        return generation

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        library = hub.transformers()
        memory = encoded.states
        visible = attention_mask(encoded, batch)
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
                memory = memory[rows]
                visible = None if visible is None else visible[rows]
            return logits_after(tokens[:, None])

        limits = [self._most_tokens] * len(batch.rows)
        if self.prompt:
            prefixes = self._prefixes(batch, self._first_logits(encoded, batch), _is_timed(batch))
            given = batch.padded([[*self.prompt, *prefix] for prefix in prefixes], 0)
            return Generation(logits_after(given), advance, self.end, limits)
        first_logits = logits_after(self._starts(batch))
        prefixes = self._prefixes(batch, first_logits, _is_timed(batch))
        if len(prefixes[0]) == 1:  # an English model with timestamps has nothing after its start token
            return Generation(first_logits, advance, self.end, limits)
        return Generation(logits_after(batch.padded(prefixes, 0)[:, 1:]), advance, self.end, limits)

    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]:
        return self.timestamps.segments(tokens)

    def has_failed(self, tokens: Sequence[int]) -> bool:
        is_endless = len(tokens) >= self._most_tokens
        return is_endless or bool(loop_period([token for token in tokens if token < self.end]))

    def impressions(self, encoded: Encoded, batch: Batch) -> list[WindowProbe]:
        logits = self.logits(encoded, batch, self._starts(batch))[:, 0].float()
        no_speech = logits.softmax(1)[:, self.timestamps.no_speech]
        prefixes = self._prefixes(batch, logits)
        languages = [self.prefixes.codes.get(prefix[1], "en") for prefix in prefixes]
        return list(map(WindowProbe, no_speech.tolist(), languages))

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        texts = [[token for token in each.tokens if token < self.end] for each in best]
        prefixes = self._prefixes(batch, self._first_logits(encoded, batch))
        inputs = [[*prefix, *text] for prefix, text in zip(prefixes, texts, strict=True)]
        with self.alignment_heads.recording() as recorded:
            states = self._decode(batch.padded(inputs, self.end), encoded.states, attention_mask(encoded, batch))
        queries, keys = (torch.cat(each, 1) for each in recorded)
        found, first = [], self.prefixes.length - 1  # the position that predicts the first token of the text
        for place, (row, text) in enumerate(zip(batch.rows, texts, strict=True)):
            last = first + len(text)
            quiet = quiet_frames(batch.waveforms[place, : row.samples].cpu().numpy())
            logits = self.network.proj_out(states[place, first : last + 1]).float()[:-1, : self.end]
            scores = logits.log_softmax(1)[range(len(text)), text].tolist()
            weights = attention_weights(queries[place, :, first - 1 : last + 1], keys[place, :, : len(quiet)])
            found.append(attended_words(weights, text, scores, quiet, tokenizer))
        return found

    @property
    def _most_tokens(self) -> int:
        return self.most_positions - self.prefixes.length - len(self.prompt)

    def _first_logits(self, encoded: Encoded, batch: Batch) -> Tensor | None:
        """None if no language has to be detected."""
        is_known = all(self.prefixes.language_token(row.utterance.language) for row in batch.rows)
        if is_known:
            return None
        return self.logits(encoded, batch, self._starts(batch))[:, 0]

    def _starts(self, batch: Batch) -> Tensor:
        return batch.padded([[self.prefixes.start]] * len(batch.rows), 0)

    def _prefixes(self, batch: Batch, first_logits: Tensor | None, timed: bool = False) -> list[list[int]]:
        """The token after the start token is the language, which serves the rows that name none."""
        languages = sorted(self.prefixes.codes)
        best = [0] * len(batch.rows) if first_logits is None else first_logits[:, languages].argmax(1).tolist()
        pairs = zip(batch.rows, best, strict=True)
        return [self.prefixes.of(row.utterance, languages[each], timed) for row, each in pairs]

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
        decoder = self.network.model.decoder
        done = 0 if cache is None else cache.get_seq_length()
        known = torch.arange(done + tokens.shape[1], device=tokens.device)
        states = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=known[done:])
        states = F.dropout(states, decoder.dropout, decoder.training)
        causal = (known[done:, None] >= known)[None, None]
        caching = {"use_cache": False} if cache is None else cache_argument(decoder, cache)
        for layer in decoder.layers:
            states = layer(states, causal, memory, encoder_attention_mask=visible, **caching)
        return decoder.layer_norm(states)
