"""Who proposes edits, and the proxy's tools."""
