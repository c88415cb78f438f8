"""The benchmark's backend and its peer. Usage: servers.py backend PORT WINDOW, or servers.py relay PORT UPSTREAM."""

import asyncio
import secrets
import sys

import httpx2
import msgspec
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse

BYTES_PER_TOKEN = 4
MOST_BYTES = 32 * 2**20  # Anthropic's limit on a request


class Asked(msgspec.Struct):
    stream: bool = False
    chunks: int = 1
    pause: float = 0


def backend(window):
    """Answers at once with a tool call, or streams as many chunks as it is asked for."""
    app = FastAPI()

    def reply(value):
        return Response(msgspec.json.encode(value), media_type="application/json")

    @app.get("/v1/models")
    async def models():
        return reply({"data": [{"id": "m", "max_model_len": int(window)}]})

    @app.post("/tokenize")
    async def tokenize(request: Request):
        return reply({"count": len(await request.body()) // BYTES_PER_TOKEN})

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        body = await request.body()
        asked, head = msgspec.json.decode(body, type=Asked), {"id": secrets.token_hex(8), "created": 1, "model": "m"}
        usage = {"prompt_tokens": len(body) // BYTES_PER_TOKEN, "completion_tokens": asked.chunks}
        if asked.stream:
            return StreamingResponse(frames(asked, head, usage), media_type="text/event-stream")
        function = {"name": "shell", "arguments": f'{{"command": "make part-{secrets.token_hex(3)}"}}'}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "I will look at the next part.", "tool_calls": [call]}
        return reply(
            {**head, "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}], "usage": usage}
        )

    @app.post("/v1/messages")
    async def messages(request: Request):
        body = await request.body()
        if len(body) > MOST_BYTES:
            return Response(status_code=413)
        msgspec.json.decode(body, type=Asked)  # the same work as on the chat route
        command = {"command": f"make part-{secrets.token_hex(3)}"}
        call = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": "shell", "input": command}
        content = [{"type": "text", "text": "I will look at the next part."}, call]
        usage = {"input_tokens": len(body) // BYTES_PER_TOKEN, "output_tokens": 1}
        head = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": "m"}
        return reply({**head, "content": content, "stop_reason": "tool_use", "usage": usage})

    @app.post("/v1/responses")
    async def responses(request: Request):
        usage = {"input_tokens": len(await request.body()) // BYTES_PER_TOKEN, "output_tokens": 1}
        function = {"name": "shell", "arguments": f'{{"command": "make part-{secrets.token_hex(3)}"}}'}
        call = {
            "type": "function_call",
            "id": f"fc_{secrets.token_hex(8)}",
            "call_id": secrets.token_hex(12),
            **function,
        }
        head = {"id": f"resp_{secrets.token_hex(8)}", "object": "response", "model": "m", "status": "completed"}
        return reply({**head, "output": [call], "usage": usage})

    async def frames(asked, head, usage):
        def frame(delta, finish=None, **more):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return b"data: %s\n\n" % msgspec.json.encode({**head, "choices": [choice], **more})

        word = frame({"content": " word"})
        for _ in range(asked.chunks):
            yield word
            await asyncio.sleep(asked.pause)
        yield frame({}, "stop", usage=usage) + b"data: [DONE]\n\n"

    return app


def relay(upstream):
    """The floor for this stack: the bytes go through, and nothing else is done."""
    app = FastAPI()
    client = httpx2.AsyncClient(
        base_url=upstream, timeout=600, trust_env=False, limits=httpx2.Limits(max_connections=None)
    )

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def forward(path: str, request: Request):
        answer = await client.send(
            client.build_request(request.method, path, content=await request.body()), stream=True
        )
        kind = answer.headers["content-type"]
        if "event-stream" in kind:
            return StreamingResponse(answer.aiter_raw(), media_type=kind)
        return Response(await answer.aread(), answer.status_code, media_type=kind)

    return app


if __name__ == "__main__":
    role, port, argument = sys.argv[1:]
    app = {"backend": backend, "relay": relay}[role](argument)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning", timeout_keep_alive=600)
