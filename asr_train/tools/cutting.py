"""The limits of a cut, under the name that the commands import."""

from asr_train.inference.cutting import Limits

__all__ = ["Limits"]
