"""The parts of compare.py. Each has a `measure(setting)` that yields sections."""
