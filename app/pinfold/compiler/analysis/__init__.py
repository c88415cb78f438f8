"""What can be read from a message or a summary, with no model."""
