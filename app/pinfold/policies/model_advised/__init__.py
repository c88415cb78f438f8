"""Policies that ask the served model when or how to fold."""
