"""Quantized Hugging Face checkpoints: one file for each scheme, and what the schemes share."""
