"""What `export` writes for each kind of task, and how it becomes a checked ONNX file."""
