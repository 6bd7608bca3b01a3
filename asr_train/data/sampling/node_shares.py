from asr_train.data.sampling.partition import NOBODY, Owners  # noqa: F401  # MOVED
