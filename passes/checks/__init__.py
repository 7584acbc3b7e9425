"""Passes that check a model's settings or its graph, and change nothing."""
