"""The ops that a model's mathematics is written in."""
