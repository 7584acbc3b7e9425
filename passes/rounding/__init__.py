"""Passes that decide where and how activations are rounded."""
