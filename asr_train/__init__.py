"""A speech recognition trainer whose runs depend only on config, data and seed."""

import os

# ONNX Runtime would report its use to its maker. It reads this as it is imported, whichever library does that.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
