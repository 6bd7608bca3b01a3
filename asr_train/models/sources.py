from asr_train.models.hub import forget_branches, locate  # noqa: F401  # MOVED
