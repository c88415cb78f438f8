"""Judges when to fold, and which text the agent will need again."""
