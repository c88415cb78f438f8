"""Prose compression with LLMLingua-2."""
