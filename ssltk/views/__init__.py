"""Augmentations and view generators, as batched tensor code."""
