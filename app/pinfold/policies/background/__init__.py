"""Summaries, hand-over notes and compressed text, prepared before a fold needs them."""
