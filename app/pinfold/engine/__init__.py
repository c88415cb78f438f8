"""Turns a branch and a request into a prompt, with no database and no HTTP client. Start with `turn.py`."""
