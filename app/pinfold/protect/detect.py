"""Finds standing rules in what a user typed."""

from pinfold.core.pin import Kind


def detect(text: str) -> list[tuple[Kind, str]]:
    """The standing rules in a user message, in order. Each is whole sentences, and a substring of `text`."""
    return []
