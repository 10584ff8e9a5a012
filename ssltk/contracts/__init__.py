"""What a plugin builds on: the six base classes, and the values that pass between them."""
