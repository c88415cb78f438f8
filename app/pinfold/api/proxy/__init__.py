"""The routes that model clients call."""
