"""Training and decoding for models that read long audio a window at a time, as Whisper does.

These names are its interface. A run calls `create_sampler` and `find_breaks`, and a transcriber `window_decoder`.
An `Aligner` serves those breaks, and the cutting of any model's long clips.
What the models themselves offer is in `asr_train.core.windows`.
"""

from asr_train.longform.aligner import Aligner, Purpose
from asr_train.longform.breaks import BreakSettings, find_breaks
from asr_train.longform.decoding import Stretch, WindowDecoder, window_decoder
from asr_train.longform.sampler import create_sampler

__all__ = [
    "Aligner",
    "BreakSettings",
    "Purpose",
    "Stretch",
    "WindowDecoder",
    "create_sampler",
    "find_breaks",
    "window_decoder",
]
