"""Passes that add the KV caches, and arrange the tokens that fill them."""
