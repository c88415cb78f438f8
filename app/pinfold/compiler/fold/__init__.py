"""Writes the block that stands in the prompt for folded messages."""
