from asr_train.audio.reading import load_measured  # noqa: F401  # MOVED
