"""Network architectures, private client training and ONNX export: the only torch code in `common`."""
