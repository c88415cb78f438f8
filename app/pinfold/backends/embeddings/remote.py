"""Embeddings from the `/v1/embeddings` route of a configured backend."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinfold.backends.router import Router
from pinfold.core.errors import ApiError, EmbeddingFailed
from pinfold.core.json import dump


class BackendEmbedder:
    """The model is routed as a client's would be. Only the backend's configured key is sent, never a client's."""

    def __init__(self, router: Router, model: str) -> None:
        self._router, self.model = router, model

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        try:
            backend = (await self._router.find(self.model, {})).backend
            answer = await backend.fetch("/v1/embeddings", {}, dump({"model": self.model, "input": list(texts)}))
        except ApiError as error:
            raise EmbeddingFailed(
                f"the backend did not embed with {self.model} ({error.status} {error.code})"
            ) from None
        try:
            by_position = {entry["index"]: entry["embedding"] for entry in answer["data"]}
            vectors = np.array([by_position[position] for position in range(len(texts))], np.float32)
        except (KeyError, TypeError, ValueError):
            vectors = np.zeros(0, np.float32)
        if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise EmbeddingFailed(f"the backend's answer for {self.model} was not one vector for each text")
        return vectors
