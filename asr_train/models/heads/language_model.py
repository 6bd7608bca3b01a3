"""A causal language model as a head. The encoder's states take the place of tokens in its prompt."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.heads.autoregressive import Autoregressive, token_limits
from asr_train.models.heads.output_layer import separate_output_layer, term_of_logits, token_term
from asr_train.models.outputs import Encoded, Term
from asr_train.search.generation import Generation

PROMPT_ROOM = 128  # positions that are reserved for the prompt when a clip's fit is judged


class LanguageModel(Autoregressive):
    """Its weights are those in the transformers model `llm`."""

    def __init__(self, llm: Any, end: int) -> None:
        self.llm = llm
        self.end = end
        self.sizes = llm.config.get_text_config()
        self.most_positions = self.sizes.max_position_embeddings
        self.output_layer = separate_output_layer(llm, "inputs_embeds")

    @abstractmethod
    def around_audio(self, encoded: Encoded, batch: Batch, row: int) -> tuple[list[int], list[int]]:
        """The tokens of that row's prompt, before and after its audio."""

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(frames + PROMPT_ROOM + tokens < self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"answer": batch.token_lengths + 1}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        return {"answer": self._answered(encoded, batch)[0]}

    def _answered(self, encoded: Encoded, batch: Batch, **options: Any) -> tuple[Term, Any, Tensor]:
        """The loss, the language model's whole output, and the mask of its positions."""
        answers = [[*row.tokens, self.end] for row in batch.rows]
        embedded, mask = self._inputs(encoded, batch, [answer[:-1] for answer in answers], range(len(answers)))
        last = max(map(len, answers))
        if self.output_layer is None:
            output = self._run(embedded, mask, last, use_cache=False, **options)
            return term_of_logits(output.logits, answers, batch), output, mask
        output = self.llm.base_model(**self._arguments(embedded, mask), use_cache=False, **options)
        return token_term(self.output_layer, output.last_hidden_state[:, -last:], answers, batch), output, mask

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        embedded, mask = self._inputs(encoded, batch, [target[:-1] for target in targets], owners)
        return self._run(embedded, mask, max(map(len, targets)), use_cache=False).logits

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        embedded, mask = self._inputs(encoded, batch, [[]] * len(batch.rows), range(len(batch.rows)))
        limits = token_limits(batch, (self.most_positions - mask.sum(1)).tolist())
        stored = hub.fixed_cache(self.llm.config, mask.shape[1] + max(limits))
        cache = hub.cache_argument(self.llm, stored)

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal mask
            if parents is not None:
                stored.reorder_cache(parents)
                mask = mask[parents]
            mask = F.pad(mask, (0, 1), value=True)
            embedded = self.llm.get_input_embeddings()(tokens[:, None])
            return self._run(embedded, mask, 1, **cache).logits[:, -1].float()

        first = self._run(embedded, mask, 1, **cache).logits[:, -1].float()
        return Generation(first, advance, self.end, limits)

    def _inputs(
        self, encoded: Encoded, batch: Batch, answers: list[list[int]], owners: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Embeddings [rows, positions, width] and their mask, padded on both sides so that all answers line up."""
        audio = batch.repeated(encoded.states, owners)
        longest_answer = max(map(len, answers))
        lengths = encoded.lengths.tolist()
        sequences = []  # of codes: 0 and above are tokens, -1 is padding, and -2 and below are the audio's frames
        for owner, answer in zip(owners, answers, strict=True):
            before, after = self.around_audio(encoded, batch, owner)
            sequence = [*before, *range(-2, -2 - lengths[owner], -1), *after, *answer]
            if len(sequence) > self.most_positions:
                name = batch.rows[owner].utterance.id
                raise UserError(f"The prompt of {name} is too long for the language model. Shorten it.")
            sequences.append(sequence + [-1] * (longest_answer - len(answer)))
        codes = batch.padded([sequence[::-1] for sequence in sequences], -1).flip(1)
        text = self.llm.get_input_embeddings()(codes.clamp_min(0))
        frames = (-2 - codes).clamp_min(0)
        speech = audio.gather(1, frames[..., None].expand(-1, -1, audio.shape[2]))
        return torch.where((codes < -1)[..., None], speech.to(text.dtype), text), codes != -1

    def _run(self, embedded: Tensor, mask: Tensor, last: int, **options: Any) -> Any:
        """The language model's output, with logits for only the `last` positions."""
        return self.llm(**self._arguments(embedded, mask), logits_to_keep=last, **options)

    def _arguments(self, embedded: Tensor, mask: Tensor) -> dict[str, Tensor]:
        positions = (mask.cumsum(1) - 1).clamp(0, self.most_positions - 1)[:, -embedded.shape[1] :]
        return {"inputs_embeds": embedded, "attention_mask": mask.long(), "position_ids": positions}
