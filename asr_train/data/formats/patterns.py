from asr_train.storage.patterns import (
    data_files,  # noqa: F401  # MOVED
    exists,  # noqa: F401  # MOVED
)
