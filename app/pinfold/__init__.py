"""pinfold: an OpenAI-compatible context gateway. Only the names exported here are public."""

__version__ = "0.2.0"
__all__ = ["__version__"]
