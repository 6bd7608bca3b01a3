from asr_train.data.packing import (
    MANIFEST,  # noqa: F401  # MOVED
    manifest_lines,  # noqa: F401  # MOVED
)
