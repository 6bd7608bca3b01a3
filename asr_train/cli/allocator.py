from asr_train.cli.process import keep_freed_memory, return_freed_memory  # noqa: F401  # MOVED
