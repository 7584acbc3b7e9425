"""Ops on matrices in the layouts that our CPU kernels stream."""
