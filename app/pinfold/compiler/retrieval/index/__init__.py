"""Indexes a branch, by words and by meaning, for recall and for the search tools."""
