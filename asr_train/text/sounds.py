from asr_train.text.scripts import romanised  # noqa: F401  # MOVED
