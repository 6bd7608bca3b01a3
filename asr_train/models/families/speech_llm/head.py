"""The speech LLM's head: its prompt comes from a template, and it may have experts to balance."""

from typing import Any

import torch
from torch import Tensor

from asr_train.core.batch import Batch, Row
from asr_train.models.experts import imbalance
from asr_train.models.heads.language_model import LanguageModel
from asr_train.models.outputs import Encoded, Term
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer


class LanguageModelHead(LanguageModel):
    def __init__(self, llm: Any, tokenizer: PretrainedTokenizer, prompt: str, template: str) -> None:
        super().__init__(llm, tokenizer.inner.eos_token_id)
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.template = template
        self.router_weight = getattr(self.sizes, "router_aux_loss_coef", 0.0)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = super().counts(batch)
        if self.router_weight:
            around = torch.tensor([sum(map(len, self._around_audio(row))) for row in batch.rows])
            counts["router"] = around + batch.token_lengths
        return counts

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        if not self.router_weight:
            return super().losses(encoded, batch)
        answer, output, mask = self._answered(encoded, batch, output_router_logits=True)
        chosen = self.sizes.num_experts_per_tok
        layers = [imbalance(logits.view(*mask.shape, -1), mask, chosen) for logits in output.router_logits]
        return {"answer": answer, "router": Term(torch.stack(layers).mean(0), self.router_weight)}

    def around_audio(self, encoded: Encoded, batch: Batch, row: int) -> tuple[list[int], list[int]]:
        return self._around_audio(batch.rows[row])

    def _around_audio(self, row: Row) -> tuple[list[int], list[int]]:
        """The template may hold special tokens. A prompt, which may come from a manifest, is only ever text."""
        prompt = self.tokenizer.plain(row.utterance.prompt or self.prompt)

        def tokens(template: str) -> list[int]:
            first, *rest = (
                self.tokenizer.inner.encode(each, add_special_tokens=False) for each in template.split("{prompt}")
            )
            if rest:
                return [*first, *prompt, *rest[0]]
            return list(first)

        before, after = self.template.split("{audio}")
        return tokens(before), tokens(after)
