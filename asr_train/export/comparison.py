"""How closely an export must follow its original on test signals."""

from collections.abc import Callable

import torch
from torch import Tensor

from asr_train.core.errors import UserError
from asr_train.text.tokenizers import Tokenizer

TOLERANCE = 0.02  # in log-probability; fp32 kernels differ by less than a tenth of this


def require_close(ours: Tensor, theirs: Tensor, tolerance: float = TOLERANCE) -> float:
    gap = (ours - theirs).abs().max().item() if ours.shape == theirs.shape else torch.inf
    if not gap <= tolerance:
        raise UserError(f"The export differs from the original by {gap:.2g} in log-probability, so it was not kept.")
    return gap


def require_same_text(tokenizer: Tokenizer, blank: int, decode_frames: Callable[[list[int]], str]) -> None:
    """`decode_frames` is the export's way from each frame's best class to text. It is given every token."""
    tokens = [token for token in range(len(tokenizer)) if token != blank and tokenizer.is_text(token)]
    frames = [each for token in tokens for each in (token, token, blank)]
    if decode_frames(frames).split() != tokenizer.decode(tokens).split():
        raise UserError("The export spells its tokens otherwise than the model's tokenizer does, so it was not kept.")
