"""Summaries and compressed text, prepared before a fold needs them."""
