"""Anthropic's Messages API: `request`, `reply` and `stream` face a client, and `upstream/` faces a backend."""
