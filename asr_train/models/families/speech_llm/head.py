"""A causal language model as a head. The encoder's states take the place of tokens in its prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub
from asr_train.models.experts import imbalance
from asr_train.models.families.pretrained import cache_argument
from asr_train.models.heads.autoregressive import Autoregressive, token_sums
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.generation import Generation
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

MOST_TOKENS_A_SECOND = 25  # in generation, so that a model that loops is cut short
PROMPT_ROOM = 128  # positions that are reserved for the prompt when a clip's fit is judged


class LanguageModelHead(Autoregressive):
    def __init__(self, llm: Any, tokenizer: PretrainedTokenizer, prompt: str, template: str) -> None:
        self.llm, self.tokenizer, self.prompt, self.template = llm, tokenizer, prompt, template
        self.sizes = llm.config.get_text_config()
        self.end, self.most_positions = tokenizer.inner.eos_token_id, self.sizes.max_position_embeddings
        self.router_weight = getattr(self.sizes, "router_aux_loss_coef", 0.0)

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(frames + PROMPT_ROOM + tokens < self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = {"answer": batch.token_lengths + 1}
        if self.router_weight:
            around = torch.tensor([sum(map(len, self._around_audio(row))) for row in batch.rows])
            counts["router"] = around + batch.token_lengths
        return counts

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        answers = [[*row.tokens, self.end] for row in batch.rows]
        embedded, mask = self._inputs(encoded, batch, [answer[:-1] for answer in answers], range(len(answers)))
        routing = {"output_router_logits": True} if self.router_weight else {}
        output = self._run(embedded, mask, max(map(len, answers)), use_cache=False, **routing)
        predictions = Predictions(output.logits, batch.token_lengths + 1)
        terms = {"answer": Term(token_sums(output.logits, answers, batch), 1.0, predictions)}
        if self.router_weight:
            chosen = self.sizes.num_experts_per_tok
            layers = [imbalance(logits.view(*mask.shape, -1), mask, chosen) for logits in output.router_logits]
            terms["router"] = Term(torch.stack(layers).mean(0), self.router_weight)
        return terms

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        embedded, mask = self._inputs(encoded, batch, [target[:-1] for target in targets], owners)
        return self._run(embedded, mask, max(map(len, targets)), use_cache=False).logits

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        embedded, mask = self._inputs(encoded, batch, [[]] * len(batch.rows), range(len(batch.rows)))
        stored = hub.transformers().DynamicCache(config=self.llm.config)
        cache = cache_argument(self.llm, stored)
        room = (self.most_positions - mask.sum(1)).tolist()
        wanted = [8 + MOST_TOKENS_A_SECOND * row.samples // SAMPLE_RATE for row in batch.rows]

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal mask
            if parents is not None:
                stored.reorder_cache(parents)
                mask = mask[parents]
            mask = F.pad(mask, (0, 1), value=True)
            embedded = self.llm.get_input_embeddings()(tokens[:, None])
            return self._run(embedded, mask, 1, **cache).logits[:, -1].float()

        first = self._run(embedded, mask, 1, **cache).logits[:, -1].float()
        return Generation(first, advance, self.end, list(map(min, room, wanted)))

    def _inputs(
        self, encoded: Encoded, batch: Batch, answers: list[list[int]], owners: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Embeddings [rows, positions, width] and their mask, padded on both sides so that all answers line up."""
        audio = batch.repeated(encoded.states, owners)
        places, longest_answer = [], max(map(len, answers))
        counts = encoded.lengths.tolist()
        for owner, answer in zip(owners, answers, strict=True):
            row, count = batch.rows[owner], counts[owner]
            before, after = self._around_audio(row)
            # 0 and above are tokens, -1 is padding, and below that are the audio's positions.
            places.append(
                [*before, *range(-2, -2 - count, -1), *after, *answer, *[-1] * (longest_answer - len(answer))]
            )
            if len(places[-1]) - longest_answer + len(answer) > self.most_positions:
                raise UserError(f"The prompt of {row.utterance.id} is too long for the language model. Shorten it.")
        codes = batch.padded([row[::-1] for row in places], -1).flip(1)
        text = self.llm.get_input_embeddings()(codes.clamp_min(0))
        heard = audio.gather(1, (-2 - codes).clamp_min(0)[..., None].expand(-1, -1, audio.shape[2]))
        return torch.where((codes < -1)[..., None], heard.to(text.dtype), text), codes != -1

    def _run(self, embedded: Tensor, mask: Tensor, last: int, **options: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(0, self.most_positions - 1)[:, -embedded.shape[1] :]
        return self.llm(
            inputs_embeds=embedded, attention_mask=mask.long(), position_ids=positions, logits_to_keep=last, **options
        )

    def _around_audio(self, row: Row) -> tuple[list[int], list[int]]:
        """The template may hold special tokens. A prompt, which may come from a manifest, is only ever text."""
        prompt = self.tokenizer.plain(row.utterance.prompt or self.prompt)

        def tokens(template: str) -> list[int]:
            first, *rest = (
                self.tokenizer.inner.encode(each, add_special_tokens=False) for each in template.split("{prompt}")
            )
            return [*first, *prompt, *rest[0]] if rest else list(first)

        before, after = self.template.split("{audio}")
        return tokens(before), tokens(after)
