"""Weights as lazy recipes, and the layouts that quantized ones are stored in."""
