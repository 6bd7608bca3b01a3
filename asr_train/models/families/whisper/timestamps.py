from asr_train.models.families.whisper.targets import STEP_SECONDS, Timestamps  # noqa: F401  # MOVED
