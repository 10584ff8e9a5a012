"""Pretext heads, one a file."""
