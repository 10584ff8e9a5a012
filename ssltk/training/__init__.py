"""The objective, the optimiser, the loop and its checkpoints. Nothing here knows a method by name."""
