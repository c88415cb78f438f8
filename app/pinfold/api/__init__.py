"""HTTP routes, authentication and the inspector's pages."""
