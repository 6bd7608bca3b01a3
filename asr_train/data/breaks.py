from asr_train.core.windows import WHOLE_SEGMENT  # noqa: F401  # MOVED
