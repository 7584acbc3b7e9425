"""Passes that decide how the matrices are stored."""
