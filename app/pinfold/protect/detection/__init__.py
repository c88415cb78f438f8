"""Notices standing rules in what a user typed."""
