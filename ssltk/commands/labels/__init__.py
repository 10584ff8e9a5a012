"""What `predict`, `select` and `export` share: from a few labels to answers, and the table that people fill in."""
