"""The commands that evaluate and train."""
