"""pinfold: a context gateway for the OpenAI and Anthropic APIs. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = ["Gateway", "Hold", "Pin", "__version__"]

if TYPE_CHECKING:
    from pinfold.api.in_process import Gateway, Hold, Pin
else:

    def __getattr__(name):
        """Loads the gateway at its first use, so that `import pinfold` costs nothing."""
        if name not in __all__:
            raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
        return getattr(import_module("pinfold.api.in_process"), name)

    def __dir__():
        return __all__
