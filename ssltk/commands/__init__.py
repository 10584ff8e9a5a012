"""What each command other than `train` does. None of them imports the training."""
