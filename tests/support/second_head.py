"""A head that the package does not know."""

from dataclasses import replace

from asr_train.models.families.conformer import Conformer
from asr_train.models.heads.ctc import CtcHead


class ReversedCtc(CtcHead):
    """Spells each transcript backwards, and asks for two frames a token."""

    def counts(self, batch):
        return {"reversed": super().counts(batch)["ctc"]}

    def losses(self, encoded, batch):
        rows = tuple(replace(row, tokens=row.tokens[::-1]) for row in batch.rows)
        return {"reversed": super().losses(encoded, replace(batch, rows=rows))["ctc"]}

    def fits(self, frames, tokens, repeats):
        return frames >= 2 * tokens

    def cost(self, frames, tokens):
        return frames * tokens


class WithReversedCtc(Conformer):
    def build_heads(self):
        tokens = len(self.tokenizer)
        return super().build_heads() | {"reversed": ReversedCtc(self.width, tokens + 1, tokens, coefficient=0.5)}
