from asr_train.core.windows import WindowRules  # noqa: F401  # MOVED
