"""The export for sherpa-onnx."""
