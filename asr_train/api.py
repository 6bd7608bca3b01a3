"""The public Python API: loading a model, and what a model of one's own is written against."""

from asr_train.audio.features import filterbanks, frame_count, normalised
from asr_train.core.batch import Batch, length_mask
from asr_train.core.errors import UserError
from asr_train.inference import LoadedModel, load
from asr_train.models.contract import Generation, ModelConfig, Predictions, Recogniser, Term, ctc_sums, token_sums
from asr_train.text.tokenizers import Tokenizer

__all__ = [
    "Batch",
    "Generation",
    "LoadedModel",
    "ModelConfig",
    "Predictions",
    "Recogniser",
    "Term",
    "Tokenizer",
    "UserError",
    "ctc_sums",
    "filterbanks",
    "frame_count",
    "length_mask",
    "load",
    "normalised",
    "token_sums",
]
