"""The commands that try a backend or a gateway out."""
