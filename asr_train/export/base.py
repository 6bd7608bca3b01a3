"""What an exporter is given and must do, and the checks that an export follows its original."""

import logging
import os
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import soundfile
import torch
from torch import Tensor

from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.evaluation import EvaluationBatch
from asr_train.export.formats import ExportOptions, searching_head
from asr_train.inference.corpus import transcribe_batch
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.models.contract import Recogniser
from asr_train.scoring.error_rates import Pair, count_errors
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

TOLERANCE = 0.02  # in log-probability; fp32 kernels differ by less than a tenth of this
# The share of characters that may differ. Rounding tips a choice now and then, and more often in 8 bits.
_MOST_DIFFERENT = 0.03
_MOST_DIFFERENT_IN_8_BITS = 0.15
_SPARE_CHARACTERS = 10


class ExportRequest(NamedTuple):
    transcriber: Transcriber  # the model, with the decoding that the export must have
    options: ExportOptions
    read_speech: Callable[[], list[np.ndarray]]  # gives a few clips to check the export on, or none

    @property
    def model(self) -> Recogniser:
        return self.transcriber.model

    @property
    def head(self) -> str:
        """The name of the head that it decodes with."""
        return searching_head(self.model, self.transcriber.config.method)


class Written(NamedTuple):
    difference: float  # the largest from the original on test signals, before any rounding to 8 bits
    keeps_scores: bool = True  # whether it computes and searches as the model does, so that the card's scores hold


class Exporter(ABC):
    """Writes models for one runtime."""

    library: ClassVar[str]  # as the export's model card names it
    compared: ClassVar[str] = "log-probabilities"  # what `Written.difference` is measured on

    def __init__(self, name: str, flags: str) -> None:
        self.name = name  # of its format, and of its example program
        self.flags = flags  # that choose it, for messages

    def concerns(self, model: Recogniser) -> bool:
        """Whether this format is worth a mention for such a model, even if only to say why it is refused."""
        return True

    @abstractmethod
    def obstacle(self, model: Recogniser, head: str) -> str | None:
        """Says why it cannot export a model that decodes with this head. None if it can."""

    @abstractmethod
    def write(self, request: ExportRequest, folder: Path) -> Written:
        """Writes a model without an obstacle into a folder, and checks the result in its runtime.

        The folder already holds the example program, and the decoding settings for it.
        """


def require_close(ours: Tensor, theirs: Tensor, tolerance: float = TOLERANCE) -> float:
    """Returns the largest difference, and refuses an export for which that is too large."""
    difference = torch.inf
    if ours.shape == theirs.shape:
        difference = (ours - theirs).abs().max().item()
    if not difference <= tolerance:  # also for NaN
        raise UserError(
            f"The export differs from the original by {difference:.2g} in log-probability, so it was not kept."
        )
    return difference


def require_same_text(tokenizer: Tokenizer, blank: int, spell: Callable[[list[int]], str]) -> None:
    """Checks an export's spelling of every token."""
    tokens = [token for token in range(len(tokenizer)) if token != blank and tokenizer.is_text(token)]
    if spell(tokens).split() != tokenizer.decode(tokens).split():
        raise UserError("The export spells its tokens otherwise than the model's tokenizer does, so it was not kept.")


def require_same_transcripts(
    transcriber: Transcriber, program: Sequence[str], runtime: str, clips: Sequence[np.ndarray], is_int8: bool
) -> None:
    """Checks that `program`, an export's transcribe.py with its options, gives about the model's transcripts."""
    pairs = []
    for clip, theirs in zip(clips, _run_example(program, runtime, clips), strict=True):
        batch = Batch.of([torch.from_numpy(clip)], [Row(FILLER.utterance, len(clip), place=0)])
        ours = transcribe_batch(EvaluationBatch(batch, [], []), transcriber, plain_forward(transcriber.model))
        pairs.append(Pair("", ours.transcripts[0].text, theirs))
    counts = count_errors(pairs, "cer")
    errors = int(counts[:, :3].sum())
    characters = int(counts[:, 3].sum())
    same = sum(pair.reference == pair.hypothesis for pair in pairs)
    agreement = f"{runtime} gives the model's transcripts on {same} of {len(pairs)} clips"
    allowed_share = _MOST_DIFFERENT_IN_8_BITS if is_int8 else _MOST_DIFFERENT
    if errors > _SPARE_CHARACTERS + allowed_share * characters:
        message = f"{agreement}, and {errors} of {characters} characters differ, so the export was not kept."
        if is_int8:
            message += " Try it without --int8."
        raise UserError(message)
    logger.info("%s; %d of %d characters differ.", agreement, errors, characters)


def _run_example(program: Sequence[str], runtime: str, clips: Sequence[np.ndarray]) -> list[str]:
    """Transcribes the clips in a process of its own, since a runtime may exit at what it cannot load."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [str(Path(scratch, f"{number}.wav")) for number in range(len(clips))]
        for path, clip in zip(paths, clips, strict=True):
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
        environment = os.environ | {"PYTHONUTF8": "1"}
        done = subprocess.run(
            [sys.executable, *program, *paths], capture_output=True, encoding="utf-8", env=environment
        )
    if done.returncode:
        raise UserError(f"{runtime} cannot run the export, so it was not kept. It says: {done.stderr.strip()[-400:]}")
    lines = done.stdout.split("\n")[:-1]
    return [line.partition("\t")[2] for line in lines]
