"""Ops whose bodies use onnxruntime's contrib ops, or read those ops' layouts."""
