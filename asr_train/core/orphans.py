from asr_train.core.signals import LAUNCHER, stop_without_the_launcher  # noqa: F401  # MOVED
