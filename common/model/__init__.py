"""The model file, ONNX inference and model validation."""
