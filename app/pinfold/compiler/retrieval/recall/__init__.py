"""Finds what a request or a step points at, and writes it as a block of the prompt."""
