"""Brings back folded originals that the newest message points at."""

from pinfold.core.context import Context
from pinfold.core.edit import Insert


def recall(context: Context, actor: str) -> list[Insert]:
    return []
