"""Chat prompts for a backend that speaks Messages, and its replies as chat's."""
