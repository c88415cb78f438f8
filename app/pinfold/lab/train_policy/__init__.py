"""Trains the weights of the `learned` profile."""
