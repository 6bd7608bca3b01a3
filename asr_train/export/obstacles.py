from asr_train.export.formats import describe_exports  # noqa: F401  # MOVED
