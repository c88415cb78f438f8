"""A client's own key goes only to the backend that serves its model."""

from contextlib import ExitStack

import pytest
from starlette.responses import JSONResponse

from pinfold.api.server import in_thread
from pinfold.lab.scripted import ScriptedBackend
from tests.support.rig import user

KEY = {"authorization": "Bearer sk-own"}


class Provider:
    """Lists one model, if `locked` only to a caller with a key, and records the paths at which it saw the key."""

    def __init__(self, model, locked=False):
        self.model, self.locked, self.backend, self.saw_key = model, locked, ScriptedBackend(), []

    async def __call__(self, scope, receive, send):
        app = self.backend.app
        if scope["type"] == "http":
            keyed = b"sk-own" in dict(scope["headers"]).get(b"authorization", b"")
            self.saw_key += [scope["path"]] if keyed else []
            if self.locked and not keyed:
                app = JSONResponse({"error": {"message": "No key."}}, 401)
            elif scope["path"] == "/v1/models":
                app = JSONResponse({"data": [{"id": self.model, "max_model_len": 4096}]})
        await app(scope, receive, send)


@pytest.fixture
def behind(serve):
    with ExitStack() as stack:

        def start(*providers, **settings):
            *others, last = [stack.enter_context(in_thread(provider)) for provider in providers]
            return serve(backends=[{"url": url} for url in others], upstream=last, **settings)

        yield start


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("place", [0, 1])
def test_finding_a_model_and_listing_all_show_the_key_to_no_other_backend(behind, place, locked):
    providers = [Provider("other"), Provider("other")]
    providers[place] = Provider("mine", locked)
    rig = behind(*providers)
    assert rig.chat([user("Hello")], model="mine", headers=KEY).message
    assert {model["id"] for model in rig.http.get("/v1/models", headers=KEY).json()["data"]} == {"mine", "other"}
    assert "/v1/chat/completions" in providers[place].saw_key
    assert not providers[1 - place].saw_key


def test_between_two_backends_that_hide_their_models_the_key_goes_to_neither(behind):
    providers = Provider("mine", locked=True), Provider("other", locked=True)
    error = behind(*providers).chat([user("Hello")], model="mine", headers=KEY).error
    assert (error["code"], "`models`" in error["message"]) == ("backend_ambiguous", True)
    assert not any(provider.saw_key for provider in providers)


def test_a_side_model_on_another_backend_does_not_get_the_key(behind):
    side, served = Provider("side"), Provider("mine")
    rig = behind(side, served, profiles={"default": {"extract_rules": True, "side_model": "side"}})
    assert rig.chat([user("Never force-push.")], model="mine", headers=KEY).message
    assert (len(side.backend.received), side.saw_key) == (1, [])


def test_an_error_that_repeats_the_backends_own_key_does_not_show_it_to_the_client(serve):
    refusal = JSONResponse({"error": {"message": "The key sk-operators-own has expired."}}, 401)
    error = serve(upstream_key="sk-operators-own").chat([user("Hello")], refusal).error
    assert "has expired" in error["message"] and "sk-operators-own" not in str(error)
