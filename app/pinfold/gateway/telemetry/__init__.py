"""Metrics and the process log. Neither holds text from a conversation."""
