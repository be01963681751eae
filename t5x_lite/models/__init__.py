"""Flax Linen models: arrays in, arrays out."""
