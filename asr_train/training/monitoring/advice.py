"""Tells the user, once for each kind, that a run is going badly and what to try."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from asr_train.core.schema import build
from asr_train.training.validation import ScoredSet

logger = logging.getLogger(__name__)

BLANK_STEPS = 300  # a new CTC model may write nothing for so long
_SMOOTHING = 0.7  # of the training loss, from one logged step to the next
_SLOWER = "Try a third of optim.lr, or a longer schedule.warmup_steps."


@dataclass
class Advice:
    """A state of the checkpoints, so that a resumed run says what an unbroken one would. Only rank 0 uses it."""

    given: list[str] = field(default_factory=list)
    loss: float | None = None  # smoothed
    lowest_loss: float | None = None
    lowest_valid_loss: float | None = None
    validations_above: int = 0  # in a row, with a loss well above the lowest

    def on_loss(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):  # such a step has its own warning
            return
        if self.loss is not None:
            loss = _SMOOTHING * self.loss + (1 - _SMOOTHING) * loss
        lowest = _lower(loss, self.lowest_loss)
        self.loss = loss
        self.lowest_loss = lowest
        if self.loss > lowest + 0.5 * abs(lowest) + 0.5:  # the constant passes over the noise of a loss near 0
            self._give(
                "divergence",
                f"The run is diverging: by step {step}, the training loss has risen from about {lowest:.2f} to "
                f"{self.loss:.2f}. {_SLOWER}",
            )

    def on_validation(self, step: int, scored: ScoredSet, is_best: bool, is_warm: bool, is_last: bool) -> None:
        loss = scored.row["loss"]
        if loss is not None and not math.isfinite(loss):
            self._give("divergence", f"The run is diverging: at step {step}, the validation loss is {loss}. {_SLOWER}")
            return
        reference_length = sum(len(pair.reference) for pair in scored.pairs if pair.hypothesis is not None)
        written_length = sum(len(pair.hypothesis or "") for pair in scored.pairs)
        if is_warm and written_length < 0.02 * reference_length:
            self._give(
                "blank",
                f"The model writes next to nothing at step {step}. A new model does that for its first few hundred "
                "steps. If it lasts, train longer, lower optim.lr, or fine-tune a pretrained model (model=whisper).",
            )
        if loss is None:
            return
        lowest = _lower(loss, self.lowest_valid_loss)
        self.lowest_valid_loss = lowest
        if loss > 1.1 * lowest + 0.01:
            self.validations_above += 1
        else:
            self.validations_above = 0
        needed = 1 if is_last else 2
        if self.validations_above >= needed and not is_best:
            self._give(
                "turned",
                f"The validation loss has turned: it was {lowest:.2f}, and is {loss:.2f} at step {step}. The best "
                "checkpoints are kept. Try fewer steps, train.early_stopping_patience, a lower optim.lr, or more data.",
            )

    def _give(self, kind: str, words: str) -> None:
        if kind not in self.given:
            self.given.append(kind)
            logger.warning("%s", words)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(build(Advice, state)))


def _lower(loss: float, lowest: float | None) -> float:
    if lowest is None:
        return loss
    return min(loss, lowest)
