"""Finds the earlier turn that a request continues, and carries its state forward."""
