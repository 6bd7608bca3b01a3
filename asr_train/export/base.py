"""What an exporter is given and must do, and the checks that an export follows its original."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from asr_train.core.errors import Disagreement
from asr_train.export.formats import ExportOptions, searching_head
from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Recogniser
from asr_train.models.language import AUTO
from asr_train.text.tokenizers import Tokenizer

TOLERANCE = 0.02  # in log-probability; fp32 kernels differ by less than a tenth of this


class ExportRequest(NamedTuple):
    transcriber: Transcriber  # the model, with the decoding that the export must have
    options: ExportOptions

    @property
    def model(self) -> Recogniser:
        return self.transcriber.model

    @property
    def head(self) -> str:
        """The name of the head that it decodes with."""
        return searching_head(self.model, self.transcriber.config.method)


class Written(NamedTuple):
    difference: float | None  # the largest from the original on test signals, before any rounding to 8 bits
    keeps_scores: bool = True  # whether it computes and searches as the model does, so that the card's scores hold


class Exporter(ABC):
    """Writes models for one runtime."""

    library: ClassVar[str]  # as the export's model card names it
    compared: ClassVar[str] = "log-probabilities"  # what `Written.difference` is measured on
    runtime_module: ClassVar[str]
    holds_to_a_script: ClassVar[bool] = True  # whether its program has the model's rule for that
    check_flags: ClassVar[tuple[str, ...]] = ()  # with which its program decodes as `for_the_check` does

    def __init__(self, name: str, flags: str) -> None:
        self.name = name  # of its format, and of its example program
        self.flags = flags  # that choose it, for messages

    def concerns(self, model: Recogniser) -> bool:
        """Whether this format is worth a mention for such a model, even if only to say why it is refused."""
        return True

    def is_greedy_only(self, model: Recogniser) -> bool:
        """Whether its runtime has no beam and no hotwords for this model, though it has for others."""
        return False

    def for_the_check(self, request: ExportRequest) -> Transcriber:
        """The model with the decoding whose transcripts the runtime must give."""
        if self.holds_to_a_script or request.model.languages:
            return request.transcriber
        return request.transcriber.with_language(request.options.language or AUTO, request.model)

    @abstractmethod
    def obstacle(self, model: Recogniser, head: str) -> str | None:
        """Says why it cannot export a model that decodes with this head. None if it can."""

    @abstractmethod
    def write(self, request: ExportRequest, folder: Path) -> Written:
        """Writes a model without an obstacle into a folder, and compares the result with it on test signals.

        The folder already holds the example program, and the decoding settings for it.
        """


def require_close(ours: Tensor, theirs: Tensor, tolerance: float = TOLERANCE) -> float:
    """Returns the largest difference, and refuses an export for which that is too large."""
    difference = torch.inf
    if ours.shape == theirs.shape:
        difference = (ours - theirs).abs().max().item()
    if not difference <= tolerance:  # also for NaN
        raise Disagreement(
            f"The export differs from the original by {difference:.2g} in log-probability, so it was not kept."
        )
    return difference


def require_same_text(tokenizer: Tokenizer, blank: int, spell: Callable[[list[int]], str]) -> None:
    """Checks an export's spelling of every token."""
    tokens = [token for token in range(len(tokenizer)) if token != blank and tokenizer.is_text(token)]
    if spell(tokens).split() != tokenizer.decode(tokens).split():
        raise Disagreement(
            "The export spells its tokens otherwise than the model's tokenizer does, so it was not kept."
        )
