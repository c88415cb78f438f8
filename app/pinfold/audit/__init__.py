"""Answers questions about a past conversation from its stored bytes. Nothing here keeps a cache between requests."""
