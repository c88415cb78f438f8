"""The `embedder` setting, with a real model from the hub and with a backend's embeddings route."""

import asyncio
import logging
import shutil

import pytest
from huggingface_hub import hf_hub_download
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from pinfold.api.server import in_thread
from pinfold.backends.embeddings import LocalEmbedder
from pinfold.core.errors import EmbeddingFailed
from pinfold.lab.scripted import calling
from tests.support.rig import TOOLS, eventually, say, user
from tests.support.runs import chat

MODEL = "Xenova/all-MiniLM-L6-v2"
FACT = "A collar for a Golden Retriever like Max should be soft, wide and easy to wash."
QUESTION = "Which kind of dog came up?"  # it has no word in common with the fact


def asked(rig, question=QUESTION):
    """A chat in which the fact has long been folded away, and the prompt that the question then gets."""
    agent = rig.agent(tools=None)
    agent.messages += [say("On it."), *chat(6), user("Go on."), say(FACT), *chat(100, 1), user("Go on.")]
    folded = agent.send(say("Done."))
    assert FACT not in folded.seen  # in a shorter chat, the fold's notes have room for it
    agent.messages.append(folded.message)
    if vectors := rig.gateway.services.retriever.vectors:
        eventually(lambda: vectors.is_idle)
    agent.tell(question)
    return agent, agent.send(say("Fine.")).seen


def recalled(prompt):
    return prompt.partition("recalled from earlier")[2]


def embeddings_server(answer):
    """A backend that serves only embeddings. It lists the requests that it gets."""
    received = []

    async def embeddings(request):
        received.append((request.headers.get("authorization"), await request.json()))
        return await answer(received[-1][1]["input"])

    return received, in_thread(Starlette(routes=[Route("/v1/embeddings", embeddings, methods=["POST"])]))


def test_words_alone_do_not_find_it(rig):
    assert FACT not in asked(rig)[1]


def test_a_local_model_finds_it_for_recall_and_search_and_erasure_takes_the_vectors_along(serve):
    rig = serve(embedder=MODEL)
    agent, prompt = asked(rig)
    assert FACT in recalled(prompt)
    agent.tools = TOOLS
    assert (
        FACT
        in agent.send(calling("searchContext", query="dog breed"), say("Found."))
        .calls[-1]
        .text.split("best matches")[1]
    )
    vectors = rig.gateway.services.retriever.vectors
    assert vectors.bytes > 0
    rig.api("DELETE", f"/conversations/{agent.id}")
    assert vectors.bytes == rig.gateway.services.caches.bytes == 0


def test_a_backends_route_finds_it_and_gets_only_its_own_key(serve):
    model = LocalEmbedder(MODEL)

    async def answer(texts):
        rows = list(enumerate((await model.embed(texts)).tolist()))
        return JSONResponse({"data": [{"index": index, "embedding": row} for index, row in reversed(rows)]})

    received, server = embeddings_server(answer)
    with server as origin:
        rig = serve(embedder="backend:mini", backends=[{"url": f"{origin}/v1", "models": ["mini"], "key": "own"}])
        rig.http.headers["authorization"] = "Bearer the-clients"
        assert FACT in recalled(asked(rig)[1])
    assert {(key, body["model"]) for key, body in received} == {("Bearer own", "mini")}


@pytest.mark.parametrize(("status", "body"), [(500, {}), (200, {"data": [{"index": 0, "embedding": "none"}]})])
def test_a_broken_route_warns_once_and_words_go_on(serve, caplog, status, body):
    async def answer(_):
        return JSONResponse(body, status)

    with embeddings_server(answer)[1] as origin:
        rig = serve(embedder="backend:mini", backends=[{"url": f"{origin}/v1", "models": ["mini"]}])
        assert FACT in asked(rig, "Remind me what you said about Max's collar.")[1]
    assert len([record for record in caplog.records if "words alone" in record.message]) == 1


def test_a_model_that_cannot_load_warns_once_and_words_go_on(serve, caplog, tmp_path):
    rig = serve(embedder=str(tmp_path))
    for _ in range(2):
        assert FACT in asked(rig, "Remind me what you said about Max's collar.")[1]
    (warning,) = [
        record for record in caplog.records if record.levelno >= logging.WARNING and "words" in record.message
    ]
    assert "found no tokenizer.json" in warning.message


def test_a_model_may_be_a_folder(tmp_path):
    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), tmp_path)
    with pytest.raises(EmbeddingFailed, match=r"model\.onnx"):
        asyncio.run(LocalEmbedder(str(tmp_path)).embed(["my dog"]))
    shutil.copy(hf_hub_download(MODEL, "onnx/model_quantized.onnx"), tmp_path / "model.onnx")
    dog, breed, taxes = asyncio.run(LocalEmbedder(str(tmp_path)).embed(["my dog", "my Golden Retriever", "my taxes"]))
    assert dog @ breed > dog @ taxes
