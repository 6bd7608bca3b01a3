from asr_train.storage.files import (
    JsonRow,  # noqa: F401  # MOVED
    finite,  # noqa: F401  # MOVED
    read_rows,  # noqa: F401  # MOVED
)
