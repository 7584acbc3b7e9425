"""A compiler from decoder language models to ONNX."""
