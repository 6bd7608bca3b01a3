from asr_train.storage.retries import RetryPolicy  # noqa: F401  # MOVED
