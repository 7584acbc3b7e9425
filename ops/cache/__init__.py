"""Ops on KV caches, and on the padding of the rows that they hold."""
