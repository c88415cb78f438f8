"""The `editor` profile, in which the model rewrites its own context."""
