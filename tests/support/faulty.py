"""A Conformer that goes wrong on request: FAULT=KIND:STEP[:RANK], where STEP may be `*` or `valid`.

The model is the place from which a test can act at an exact step inside a real training process.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch

from asr_train.models.contract import Recogniser
from asr_train.models.families.conformer import Conformer
from asr_train.models.outputs import Term


class Faulty(Conformer):
    def encode_for_heads(self, batch):
        if os.environ.get("FAULT") == f"SIGKILL:{batch.step}" and not self.training:  # DPO and GRPO compute no losses
            time.sleep(0.3)
            os.killpg(0, signal.SIGKILL)
        return super().encode_for_heads(batch)

    def losses_from(self, encoded, batch):
        kind, when, rank = (os.environ.get("FAULT", "") + "::").split(":")[:3]
        due = when in (("*", str(batch.step)) if self.training else ("valid",))
        if not due or rank not in ("", os.environ.get("RANK", "0")):
            return super().losses_from(encoded, batch)
        terms = super().losses_from(encoded, batch)
        if kind in ("nan", "inf"):  # NaN spoils the gradient; an added infinity spoils the loss alone
            spoil = (lambda sums: sums * torch.nan) if kind == "nan" else (lambda sums: sums + torch.inf)
            return {name: Term(spoil(term.sums), term.coefficient) for name, term in terms.items()}
        if kind == "raise":
            raise ZeroDivisionError("the first cause")
        if kind == "hang":
            time.sleep(600)
        if kind == "slow":
            time.sleep(0.3)
        if kind == "oom" and len(batch.rows) > 1:
            torch.empty(2**60, dtype=torch.uint8)
        if kind.startswith("SIG"):
            time.sleep(0.3 * (kind == "SIGKILL"))  # lets the save in flight finish
            os.killpg(0, signal.Signals[kind])
        if kind == "shell":
            subprocess.run(os.environ["FAULT_COMMAND"], shell=True, check=True)
        if kind.startswith("/"):
            with Path(kind).open("a") as file:
                file.write(json.dumps({"step": batch.step, "ids": batch.ids}) + "\n")
        return terms


class LossAlone(Recogniser):
    """Can be trained, but not asked for a transcript's probability."""

    config_class = Conformer.config_class
    blocks = counts = losses = None


class WithBuffers(Faulty):
    def __init__(self, config, tokenizer):
        super().__init__(config, tokenizer)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("odd", torch.tensor(False))
        self.decoder.output.weight = self.decoder.embedding.weight

    def losses(self, batch):
        self.calls += self.training
        self.odd.copy_(self.calls % 2 == 1)
        return super().losses(batch)
