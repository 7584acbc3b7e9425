"""Passes that move to onnxruntime's own fused ops, its contrib ops."""
