from asr_train.scoring.error_rates import confusions, worst  # noqa: F401  # MOVED
