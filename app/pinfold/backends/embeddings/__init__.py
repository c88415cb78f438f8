"""Turns text into vectors, for recall by meaning: with a small local model, or through a backend."""

from pinfold.backends.embeddings.local import LocalEmbedder
from pinfold.backends.embeddings.remote import BackendEmbedder
from pinfold.backends.router import Router

BACKEND_PREFIX = "backend:"


def make_embedder(setting: str, router: Router) -> LocalEmbedder | BackendEmbedder:
    if setting.startswith(BACKEND_PREFIX):
        return BackendEmbedder(router, setting.removeprefix(BACKEND_PREFIX).strip())
    return LocalEmbedder(setting)
