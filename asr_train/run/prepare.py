from asr_train.run.build import build_run as prepare  # noqa: F401  # MOVED
