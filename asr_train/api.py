"""The public Python API: what a model of one's own is written against. Every other module may change."""

from asr_train.audio.features import filterbanks, frame_count, normalised
from asr_train.core.batch import Batch, length_mask
from asr_train.models.contract import Generation, ModelConfig, Recogniser, Term, ctc_sums, token_sums
from asr_train.text.tokenizers import Tokenizer

__all__ = [
    "Batch",
    "Generation",
    "ModelConfig",
    "Recogniser",
    "Term",
    "Tokenizer",
    "ctc_sums",
    "filterbanks",
    "frame_count",
    "length_mask",
    "normalised",
    "token_sums",
]
