"""The public Python API: training, transcribing, the commands' functions, and the parts for a model of one's own."""

from asr_train.api.inference import LoadedModel, load
from asr_train.api.results import Recognition, TrainingResult
from asr_train.api.streaming import Stream
from asr_train.api.tools import (
    adapt,
    align,
    audit,
    average,
    check,
    compare,
    evaluate,
    export,
    list_utterances,
    ngram,
    pack,
    report,
    score,
    transcribe,
)
from asr_train.api.training import dry_run, resume, train
from asr_train.audio.config import SpecAugmentConfig
from asr_train.audio.features import filterbanks, frame_count, normalised
from asr_train.core.batch import Batch, length_mask
from asr_train.core.errors import UserError
from asr_train.models.config import HeadsConfig, ModelConfig
from asr_train.models.contract import Recogniser
from asr_train.models.encoder_with_heads import EncoderWithHeads
from asr_train.models.encoders.base import Encoder
from asr_train.models.encoders.front_end import FilterbankFrontEnd
from asr_train.models.heads.ctc import ctc_sums
from asr_train.models.heads.output_layer import token_sums
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.generation import Generation
from asr_train.text.tokenizers import Tokenizer

__all__ = [
    "Batch",
    "Encoded",
    "Encoder",
    "EncoderWithHeads",
    "FilterbankFrontEnd",
    "Generation",
    "HeadsConfig",
    "LoadedModel",
    "ModelConfig",
    "Predictions",
    "Recogniser",
    "Recognition",
    "SpecAugmentConfig",
    "Stream",
    "Term",
    "Tokenizer",
    "TrainingResult",
    "UserError",
    "adapt",
    "align",
    "audit",
    "average",
    "check",
    "compare",
    "ctc_sums",
    "dry_run",
    "evaluate",
    "export",
    "filterbanks",
    "frame_count",
    "length_mask",
    "list_utterances",
    "load",
    "ngram",
    "normalised",
    "pack",
    "report",
    "resume",
    "score",
    "token_sums",
    "train",
    "transcribe",
]
