"""Turns text into vectors, for recall by meaning: with a small local model, or through a backend."""

import asyncio
import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfold.backends.router import Router
from pinfold.core.errors import ApiError, EmbeddingFailed
from pinfold.core.json import dump

# ----------------------------------------------------------------------------------------------------------------------
# A sentence-embedding model in ONNX form, run on the CPU without torch.

_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")  # the first that the model has
_MOST_TOKENS = 256  # what small models are trained on


class LocalEmbedder:
    """`model` is a name on the Hugging Face hub, or a folder. Nothing is imported or read until the first use."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._loaded: _OnnxEncoder | None = None
        self._loading = threading.Lock()

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return await asyncio.to_thread(lambda: np.stack([self._ready().embed(text) for text in texts]))

    def _ready(self) -> "_OnnxEncoder":
        with self._loading:
            if self._loaded is None:
                if not find_spec("onnxruntime"):
                    raise EmbeddingFailed(
                        "the embeddings extra is not installed (in a clone: pip install '.[embeddings]')"
                    )
                try:
                    self._loaded = _OnnxEncoder(self.model)
                except Exception as error:  # the hub, the tokenizer and the runtime each have errors of their own
                    cause = str(error).strip().partition("\n")[0]
                    raise EmbeddingFailed(f"{self.model} did not load ({type(error).__name__}: {cause})") from error
            return self._loaded


class _OnnxEncoder:
    def __init__(self, model: str) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(_file(model, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MOST_TOKENS)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores serve requests
        options.log_severity_level = 3  # errors only, since the gateway's log is JSON Lines
        self._session = onnxruntime.InferenceSession(_file(model, *_WEIGHTS), options, ["CPUExecutionProvider"])
        self._pools_first = False
        with suppress(FileNotFoundError):
            pooling = json.loads(_file(model, "1_Pooling/config.json").read_bytes())
            self._pools_first = bool(pooling.get("pooling_mode_cls_token"))
        self.embed("")  # fails here if this is some other kind of model

    def embed(self, text: str) -> NDArray[np.float32]:
        """One text at a time, since a quantized model's result would depend on the rest of its batch."""
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = {needed.name: given[needed.name] for needed in self._session.get_inputs()}
        states = np.atleast_2d(self._session.run(None, inputs)[0][0])
        return np.asarray(states[0] if self._pools_first else states.mean(axis=0), np.float32)


def _file(model: str, *names: str) -> Path:
    """The first of these files that the model has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(model).expanduser()
    is_on_hub = not folder.is_dir() and not model.startswith(("/", ".", "~"))
    for name in names:
        if is_on_hub:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(model, name))
        elif (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"found no {' or '.join(names)}")


# ----------------------------------------------------------------------------------------------------------------------
# Embeddings from the `/v1/embeddings` route of a configured backend.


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


# ----------------------------------------------------------------------------------------------------------------------
# Turns text into vectors, for recall by meaning: with a small local model, or through a backend.

BACKEND_PREFIX = "backend:"


def make_embedder(setting: str, router: Router) -> LocalEmbedder | BackendEmbedder:
    if setting.startswith(BACKEND_PREFIX):
        return BackendEmbedder(router, setting.removeprefix(BACKEND_PREFIX).strip())
    return LocalEmbedder(setting)
