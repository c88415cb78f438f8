"""Replays recorded conversations with no backend, for `pinfold eval`."""
