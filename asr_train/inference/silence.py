"""BRIDGE"""

from typing import Any

from asr_train.longform import WindowDecoder


def invented_in_silence(reader: Any, encoded: Any, batch: Any, best: Any) -> list[bool]:  # BRIDGE
    nothing: Any = None
    return WindowDecoder(nothing, reader, nothing, None)._are_invented(encoded, batch, best)  # noqa: SLF001
