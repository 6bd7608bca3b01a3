"""Whisper's decoder as a head."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.audio.levels import quiet_frames
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.windows import TimedTokens, WindowReader
from asr_train.models import hub
from asr_train.models.families.whisper.cross_attention import (
    CachedMemory,
    Memory,
    RecordingMemory,
    accept_memories,
    alignment_heads,
)
from asr_train.models.families.whisper.padding import attention_biases
from asr_train.models.families.whisper.targets import Targets
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.heads.output_layer import Excluded, accept_losses, token_term
from asr_train.models.hub import cache_argument
from asr_train.models.outputs import Encoded, Term
from asr_train.search.generation import Generation, with_draft, with_rules
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.search.word_times import attended_words
from asr_train.text.tokenizers import Tokenizer


def attention_mask(encoded: Encoded, batch: Batch) -> Tensor | None:
    """[rows, 1, 1, frames]: the frames to attend to. None, which allows a faster kernel, if that is all of them."""
    if encoded.prompts:  # of a sparse window
        return attention_biases(encoded.prompts, encoded.states.shape[1], batch)
    if encoded.lengths.min() == encoded.states.shape[1]:
        return None
    return encoded.mask(batch)[:, None, None]


def _is_timed(batch: Batch) -> bool:
    """Whether the rows are to be written with timestamps. In a search, all rows are alike in this."""
    return any(row.window and row.window.timed for row in batch.rows)


class WhisperDecoder(Autoregressive, WindowReader):
    """Whisper's decoder. Its weights are those in the transformers model `network`."""

    times_words = True
    prompt: Sequence[int] = ()  # before the start token, in a search
    draft: Sequence[int] = ()  # what a search of one row is likely to write

    def __init__(self, network: Any, generation_config: Any, targets: Targets, reads_windows: bool) -> None:
        self.network = network
        self.generation_config = generation_config
        self.targets = targets
        self.prefixes = targets.prefixes
        self.timestamps = targets.timestamps
        self.reads_windows = reads_windows
        self.end = network.config.eos_token_id
        self.first_added = self.timestamps.first  # tokens that were added to the vocabulary follow any timestamps
        if self.timestamps.after <= network.config.vocab_size:
            self.first_added = self.timestamps.after
        self.most_positions = network.config.max_target_positions
        self.alignment_heads = alignment_heads(network.config, getattr(generation_config, "alignment_heads", None))
        accept_memories(network.model.decoder.layers)
        accept_losses(network.proj_out)

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(self.prefixes.length + tokens <= self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": torch.tensor([len(self.targets.of(row).outputs) for row in batch.rows])}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        targets = [self.targets.of(row) for row in batch.rows]
        inputs, outputs, may_be_split = zip(*targets, strict=True)
        states = self._decode(batch.padded(inputs, self.end), encoded.states, attention_mask(encoded, batch))
        pairs = zip(inputs, outputs, strict=True)
        scored = [range(len(given) - len(wanted), len(given)) for given, wanted in pairs]  # the last positions
        if any(places.start for places in scored):  # prompts need no logits, which cost more than the layers do
            states = states.take_along_dim(batch.padded(scored, 0)[:, :, None], 1)
        times = None
        if any(map(any, may_be_split)):  # there the text competes only with other text
            times = Excluded(range(self.timestamps.first, self.timestamps.after), may_be_split)
        term = token_term(self.network.proj_out, states, outputs, batch, excluded=times)
        if self.prefixes.multilingual:
            first_logits = self.network.proj_out(states[:, 0], within=self.prefixes.language_logits)
            discounts = self.prefixes.language_discounts(first_logits, [each[0] for each in outputs], batch)
            term = term._replace(sums=term.sums - discounts)
        return {"attention": term}

    def logits(self, encoded: Encoded, batch: Batch, inputs: Tensor) -> Tensor:
        """[rows, positions] of tokens -> [rows, positions, classes]"""
        return self.network.proj_out(self._decode(inputs, encoded.states, attention_mask(encoded, batch)))

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        prefixes = [self.prefixes.of(batch.rows[owner].utterance) for owner in owners]
        inputs = batch.padded([[*prefix, *each[:-1]] for prefix, each in zip(prefixes, targets, strict=True)], self.end)
        mask = attention_mask(encoded, batch)
        if mask is not None:
            mask = batch.repeated(mask, owners)
        states = self._decode(inputs, batch.repeated(encoded.states, owners), mask)
        return self.network.proj_out(states[:, self.prefixes.length - 1 :])

    def prompted(self, hotwords: Sequence[str], tokenizer: Tokenizer) -> Self:
        """A copy whose prompt has the phrases, where the text before the audio would stand."""
        tokens = tokenizer.encode_following(", ".join(hotwords))
        most = self.most_positions // 2 - 1
        if len(tokens) > most:
            raise UserError(
                f"The {len(hotwords)} hotwords make {len(tokens)} tokens, and Whisper's prompt holds {most}. "
                "Keep those that matter most, choose the method attention_beam, or pass --hotwords none."
            )
        other = copy.copy(self)
        other.prompt = [self.timestamps.start_of_earlier, *tokens]
        return other

    def expecting(self, tokens: Sequence[int]) -> Self:
        other = copy.copy(self)
        other.draft = tokens[: self._most_tokens]
        return other

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        """A generation without the tokens that stock transformers suppresses, and with the rules of long audio."""
        plain = self.start_sampling(encoded, batch)
        always = batch.on_device(torch.tensor(self.generation_config.suppress_tokens or [], dtype=torch.int64))
        at_first = self.generation_config.begin_suppress_tokens or []

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            return plain.advance(tokens, parents).index_fill_(1, always, -torch.inf)

        plain.logits.index_fill_(1, always, -torch.inf)
        plain.logits[:, at_first] = -torch.inf
        generation = plain._replace(advance=advance)
        if self.reads_windows and _is_timed(batch):
            return with_rules(generation, [self.timestamps.rule])
        return generation

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        memory = CachedMemory(encoded.states, attention_mask(encoded, batch))
        cache = hub.fixed_cache(self.network.config, self.most_positions)  # of self-attention

        def logits_after(tokens: Tensor, last: int = 1) -> Tensor:
            """[hypotheses * last, classes], after each of the last tokens."""
            return self.network.proj_out(self._decode(tokens, memory, cache=cache)[:, -last:].flatten(0, 1)).float()

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            if parents is not None:
                memory.follow(parents)
                cache.reorder_cache(parents)
            return logits_after(tokens[:, None])

        timed = _is_timed(batch)
        prefixes = [[*self.prompt, *self.prefixes.of(row.utterance, timed=timed)] for row in batch.rows]
        limits = [self._most_tokens] * len(batch.rows)
        if timed or len(batch.rows) > 1 or not self.draft:
            return Generation(logits_after(batch.padded(prefixes, 0)), advance, self.end, limits)
        logits = logits_after(batch.padded([[*prefixes[0], *self.draft]], 0), last=1 + len(self.draft))
        generation = Generation(logits[:1], advance, self.end, limits)
        return with_draft(generation, self.draft, logits[1:], lambda count: cache.crop(-count))

    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]:
        return self.timestamps.segments(tokens)

    def is_text(self, token: int) -> bool:
        return token < self.end or token >= self.first_added

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        texts = [list(filter(self.is_text, each.tokens)) for each in best]
        prefixes = [self.prefixes.of(row.utterance) for row in batch.rows]
        inputs = [[*prefix, *text] for prefix, text in zip(prefixes, texts, strict=True)]
        memory = RecordingMemory(encoded.states, attention_mask(encoded, batch), self.alignment_heads)
        states = self._decode(batch.padded(inputs, self.end), memory)
        first = self.prefixes.length - 1  # the position that predicts the first token of the text
        found = []
        for place, (row, text) in enumerate(zip(batch.rows, texts, strict=True)):
            last = first + len(text)
            quiet = quiet_frames(batch.waveforms[place, : row.samples].cpu().numpy())
            logits = self.network.proj_out(states[place, first : last + 1]).float()[:-1]
            logits[:, self.end : self.first_added] = -torch.inf
            scores = logits.log_softmax(1)[range(len(text)), text].tolist()
            weights = memory.weights(place, slice(first - 1, last + 1), len(quiet))
            found.append(attended_words(weights, text, scores, quiet, tokenizer))
        return found

    @property
    def _most_tokens(self) -> int:
        return self.most_positions - self.prefixes.length - len(self.prompt)

    def _decode(self, tokens: Tensor, memory: Tensor | Memory, mask: Tensor | None = None, cache: Any = None) -> Tensor:
        """[rows, positions] of tokens -> [rows, positions, width]. Only one token may follow those in a cache."""
        decoder = self.network.model.decoder
        done = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(done, done + tokens.shape[1], device=tokens.device)
        states = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=positions)
        states = F.dropout(states, decoder.dropout, decoder.training)
        caching = {"use_cache": False} if cache is None else cache_argument(decoder, cache)
        for layer in decoder.layers:  # without a mask their own attention is causal, and flash kernels can serve it
            states = layer(states, None, memory, encoder_attention_mask=mask, **caching)
        return decoder.layer_norm(states)
