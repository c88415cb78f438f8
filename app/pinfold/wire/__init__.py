"""The APIs' formats, without I/O: a package for each, and what they share. Start at `api.py`."""
