"""Searches the messages that have left the prompt, and brings some back."""
