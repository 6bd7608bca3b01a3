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

_sound_encode_batch = Conformer.encode_batch
_sound_losses_from = Conformer.losses_from


class Faulty(Conformer):
    """As `model.family`, it also serves processes that the harness has not started itself."""

    def encode_batch(self, batch, for_search=False):
        if os.environ.get("FAULT") == f"SIGKILL:{batch.step}" and not self.training:  # DPO and GRPO compute no losses
            _go_wrong("SIGKILL", {}, batch)
        kind, _, path = os.environ.get("FAULT", "").partition(":")
        if kind == "decoding_after" and Path(path).exists():
            _go_wrong("SIGKILL", {}, batch)
        return _sound_encode_batch(self, batch, for_search)

    def losses_from(self, encoded, batch):
        terms = _sound_losses_from(self, encoded, batch)
        kind, when, rank = (os.environ.get("FAULT", "") + "::").split(":")[:3]
        moments = ("*", str(batch.step)) if self.training else ("valid",)
        if when in moments and rank in ("", os.environ.get("RANK", "0")):
            return _go_wrong(kind, terms, batch)
        return terms


def make_the_conformer_faulty():
    """In this process only. The family stays a built-in one, so its weights are deferred and it needs no trust."""
    Conformer.encode_batch = Faulty.encode_batch
    Conformer.losses_from = Faulty.losses_from


def _go_wrong(kind, terms, batch):
    if kind == "nan":  # spoils the gradient
        return {name: Term(term.sums * torch.nan, term.coefficient) for name, term in terms.items()}
    if kind == "inf":  # spoils the loss alone
        return {name: Term(term.sums + torch.inf, term.coefficient) for name, term in terms.items()}
    if kind == "raise":
        raise ZeroDivisionError("the first cause")
    if kind == "hang":
        time.sleep(600)
    if kind in ("slow", "SIGKILL"):  # before a kill, this lets the save in flight finish
        time.sleep(0.3)
    if kind == "oom" and len(batch.rows) > 1:
        torch.empty(2**60, dtype=torch.uint8)
    if kind.startswith("SIG"):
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
