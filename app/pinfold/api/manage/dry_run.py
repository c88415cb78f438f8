"""The dry run."""

import json

from fastapi import Request, Response

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import management_router
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import read_body, turn_request
from pinfold.core.json import dump

router = management_router("dry run")

_MESSAGES = {"type": "array", "minItems": 1, "items": {"type": "object", "required": ["role"]}}
_CHAT_BODY = {"type": "object", "required": ["messages"], "properties": {"messages": _MESSAGES}}


@router.post(
    "/compile",
    response_model=schemas.Compiled,
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _CHAT_BODY}}}},
)
async def compile_request(request: Request, gateway: TheGateway, caller: Admin) -> Response:
    """What would be sent for a chat body, with the same `X-Pinfold-*` headers. It stores nothing and calls no model."""
    chat = await gateway.parse(await read_body(request))
    result = await gateway.dry_run(turn_request(request, caller, chat))
    sizes, edit_fields = result.sizes, schemas.PlannedEdit.model_fields
    pins = [
        {"id": pin.id, "source": pin.source, "kind": pin.kind, "text": pin.text, "version": pin.version}
        | {"ref": None if pin.number is None else f"m{pin.number}"}
        for pin in result.required.all
    ]
    edits = [{name: getattr(e, name) for name in edit_fields} for e in result.events if e.type.startswith("edit.")]
    tokens = {
        "received": sizes.scaled(chat.tokens),
        "sent": sizes.gauge.size if sizes.gauge else 0,
        "limit": sizes.limit if sizes.window else None,
        "window": sizes.window or None,
    }
    return json_response(
        dump(
            {"messages": json.loads(result.prompt.chat.raw)["messages"], "pins": pins, "edits": edits, "tokens": tokens}
        )
    )
