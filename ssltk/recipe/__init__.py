"""Recipes: read and merge the TOML, validate it, and write it back resolved."""
