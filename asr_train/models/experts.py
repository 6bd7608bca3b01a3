from asr_train.models.layers import imbalance  # noqa: F401  # MOVED
