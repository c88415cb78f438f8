"""Scripted backends with other routes than vLLM's."""

from starlette.responses import JSONResponse


def without(backend, *paths):
    backend.app.router.routes[:] = [route for route in backend.app.routes if route.path not in paths]
    return backend


def answering(backend, answers):
    """Replaces the backend's routes for finding a window."""
    without(backend, "/v1/models", "/tokenize")
    for path, answer in answers.items():
        backend.app.add_route(path, lambda _, a=answer: JSONResponse(a() if callable(a) else a), ["GET", "POST"])
    return backend
