"""Validation, fusion, lowering and weight encoding: one pass a file."""
