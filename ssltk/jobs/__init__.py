"""What the commands and their Python twins do."""
