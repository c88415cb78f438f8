"""The results of a client's tools, from and to the content of a chat message."""

from pinfold.core.json import Json, dump
from pinfold.wire.fields import objects, optional, required
from pinfold.wire.responses.content import chat_content
from pinfold.wire.responses.tools import CALL_TYPES, DeclaredTools

RESULT_TYPES = {f"{kind}_output" for kind in CALL_TYPES - {"tool_search_call"}} | {"tool_search_output"}
_PLAIN = ("function_call_output", "custom_tool_call_output", "local_shell_call_output")


def result_content(item: Json, path: str, *, native: bool = False) -> str | list[Json]:
    if item["type"] == "tool_search_output":
        return dump({"tools_now_available": list(DeclaredTools(objects(item, "tools", path)).by_name)}).decode()
    if item["type"] == "shell_call_output":
        return "\n\n".join(_shell_result(result, where) for where, result in objects(item, "output", path))
    if item["type"] == "apply_patch_call_output":
        return "\n".join(filter(None, [required(item, "status", str, path), optional(item, "output", str, path)]))
    return chat_content(item, "output", path, native=native) if item["type"] in _PLAIN else ""


def _shell_result(result: Json, path: str) -> str:
    """Lines stay lines, unlike in JSON, so that they can be folded and searched."""
    outcome = required(result, "outcome", dict, path)
    ending = "timed out" if outcome.get("type") == "timeout" else f"exit code {outcome.get('exit_code')}"
    return "\n".join(filter(None, [*(optional(result, name, str, path) for name in ("stdout", "stderr")), ending]))


def kept_fields(item: Json) -> Json:
    """What a Responses backend needs, besides the chat content, to have the item back."""
    left_out = ("pinfold", "output") if item["type"] in _PLAIN else ("pinfold",)
    return {name: value for name, value in item.items() if name not in left_out and value is not None}


def result_item(kept: Json, output: str | list[Json]) -> Json | None:
    """The item with `output` as its content. None if that has been edited, and this kind of item holds no text."""
    if kept["type"] in _PLAIN:
        return kept | {"output": output}
    if output == result_content(kept, "input"):
        return kept
    if kept["type"] == "apply_patch_call_output":
        return kept | {"output": output}
    if kept["type"] == "shell_call_output" and kept["output"]:
        return kept | {"output": [{"stdout": output, "stderr": "", "outcome": kept["output"][-1]["outcome"]}]}
    return None
