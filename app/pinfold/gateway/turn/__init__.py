"""One request, from its arrival to its stored reply. Start with `loop.py`."""
