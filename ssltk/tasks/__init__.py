"""From features to answers: tensors in, and a small module or a list of rows out. Nothing here reads a file."""
