from asr_train.core.windows import WindowProbe, WindowReader  # noqa: F401  # MOVED
