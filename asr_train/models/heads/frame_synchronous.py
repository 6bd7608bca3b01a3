from asr_train.models.heads.base import FrameSynchronous  # noqa: F401  # MOVED
