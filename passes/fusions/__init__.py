"""Passes that replace several nodes with one of our ops."""
