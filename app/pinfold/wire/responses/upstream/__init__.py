"""Chat prompts for a backend that speaks Responses, and its replies as chat's."""
