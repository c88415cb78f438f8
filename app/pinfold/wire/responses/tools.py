"""The tools of a Responses request, as chat's functions."""

import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pinfold.core.json import Json, dump
from pinfold.wire.body import invalid, objects, optional, pick, present, required

# ----------------------------------------------------------------------------------------------------------------------
# Tools that OpenAI defines and the client runs. Other models were not trained on them, so each gets a description.


class Builtin(NamedTuple):
    field: str
    """Where a call item holds the arguments."""
    description: str
    parameters: Json
    constants: Json
    """What a call item must also have there, and the model need not write."""


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}

BUILTINS = {
    "shell": Builtin(
        "action",
        "Runs shell commands, in order, and returns their output.",
        _object(["commands"], commands=_TEXTS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
        {},
    ),
    "local_shell": Builtin(
        "action",
        "Runs one program and returns its output. `command` is the program, then its arguments.",
        _object(["command"], command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
        {"type": "exec", "env": {}},
    ),
    "apply_patch": Builtin(
        "operation",
        "Creates, updates or deletes one file. To create, `diff` is the file's lines, each after a `+`. To update, it "
        "is hunks: a line `@@`, then lines that start with a space (context), `-` (removed) or `+` (added).",
        _object(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        )
        | {"if": {"properties": {"type": {"const": "delete_file"}}}, "else": {"required": ["diff"]}},
        {},
    ),
    # The client supplies this one's description and parameters.
    "tool_search": Builtin("arguments", "Finds more tools.", _object([]), {}),
}


# ----------------------------------------------------------------------------------------------------------------------
# Every kind of tool that a client can run is a plain function to the backend. This maps tools and calls both ways.

CALL_TYPES = {"function_call", "custom_tool_call", *(f"{kind}_call" for kind in BUILTINS)}
_DEFAULT_NAMESPACE = "functions"
_MAX_NAME = 1024  # a namespace's name is repeated for each of its tools


class DeclaredTool(NamedTuple):
    kind: str
    name: str
    namespace: str | None
    function: Json
    """Its definition for the backend."""


def flat_name(source: Json, path: str, namespace: str | None = None) -> str:
    """The name that the model and guards see."""
    name, namespace = required(source, "name", str, path), namespace or optional(source, "namespace", str, path)
    if len(name) + len(namespace or "") > _MAX_NAME:
        raise invalid(f"{path}.name", f"may have {_MAX_NAME} characters, with its namespace.")
    return name if not namespace or namespace == _DEFAULT_NAMESPACE else f"{namespace.rstrip('_')}__{name}"


class DeclaredTools:
    def __init__(self, definitions: Iterable[tuple[str, Json]]) -> None:
        self.by_name: dict[str, DeclaredTool] = {}
        self.deferred: set[str] = set()
        """The names of the tools that stay out of the prompt until a search loads them."""
        self.hosted: list[tuple[str, str]] = []
        """The path and type of each tool that only OpenAI's servers can run."""
        for path, definition in definitions:
            if definition.get("type") == "namespace":
                namespace = required(definition, "name", str, path)
                for inner_path, inner in objects(definition, "tools", path):
                    self._add(inner_path, inner, namespace)
            else:
                self._add(path, definition, None)

    def _add(self, path: str, definition: Json, namespace: str | None) -> None:
        kind = required(definition, "type", str, path)
        if kind in ("function", "custom"):
            function = _function(definition, path) if kind == "function" else _custom(definition, path)
            function = {"name": flat_name(definition, path, namespace), **function}
            tool = DeclaredTool(kind, definition["name"], namespace, function)
        elif kind == "tool_search" and definition.get("execution") != "client":
            return  # deferred tools are offered at once, which leaves it nothing to find
        elif kind in BUILTINS and (optional(definition, "environment", dict, path) or {}).get("type") in (
            None,
            "local",
        ):
            function = {
                "name": kind,
                "description": BUILTINS[kind].description,
                "parameters": BUILTINS[kind].parameters,
            }
            tool = DeclaredTool(kind, kind, None, function | pick(definition, "description", "parameters"))
        else:
            self.hosted.append((path, kind))
            return
        name = tool.function["name"]
        earlier = self.by_name.get(name, tool)
        if (earlier.kind, earlier.name) != (tool.kind, tool.name):
            raise invalid(path, f"and another tool would both reach the model as {name[:100]!r}. Rename one.")
        self.by_name[name] = tool
        if definition.get("defer_loading"):
            self.deferred.add(name)

    def chat_fields(self, body: Json, *, native: bool = False, unloaded: Collection[str] = ()) -> Json:
        """`tools`, and the fields that backends refuse without them. A `native` one gets the client's own choice."""
        if native and body.get("tool_choice") not in (None, "auto", "none"):
            body = body | {"tool_choice": "required" if self.by_name else None}  # so that no round overrides it
        choice, allowed = self._choice(body)
        if body.get("tool_choice") in (None, "auto", "none") and (native or "tool_search" in self.by_name):
            allowed.difference_update(unloaded)
        tools = [{"type": "function", "function": t.function} for name, t in self.by_name.items() if name in allowed]
        if not tools:
            if choice == "required":
                raise invalid("tool_choice", "requires a call, but there is no tool that the backend can be offered.")
            return {}
        parallel = optional(body, "parallel_tool_calls", bool)
        return present(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)

    def _choice(self, body: Json) -> tuple[Any, set[str]]:
        choice = body.get("tool_choice")
        if choice in (None, "auto", "none", "required"):
            return choice, set(self.by_name)
        if not isinstance(choice, dict):
            raise invalid("tool_choice", 'must be "auto", "none", "required" or an object.')
        if choice.get("type") == "allowed_tools":
            # Local backends do not know this form, so the other tools are withheld instead.
            allowed = {_chosen(entry, path) for path, entry in objects(choice, "tools", "tool_choice")}
            return "required" if choice.get("mode") == "required" else "auto", allowed
        name = _chosen(choice, "tool_choice")
        if name not in self.by_name:
            raise invalid("tool_choice", f"names {name[:100]!r}, which is not a tool that the backend can be offered.")
        return {"type": "function", "function": {"name": name}}, set(self.by_name)

    def is_function(self, name: str) -> bool:
        return name not in self.by_name or self.by_name[name].kind == "function"

    def call_item(self, name: str, arguments: str) -> Json:
        """The output item for a call that the model made, less its ids and status."""
        tool = self.by_name.get(name) or DeclaredTool("function", name, None, {})
        named = present(name=tool.name, namespace=tool.namespace)
        if tool.kind == "custom":
            text = (_parsed(arguments) or {}).get("input")
            return {"type": "custom_tool_call", **named, "input": text if isinstance(text, str) else arguments}
        if builtin := BUILTINS.get(tool.kind):
            from jsonschema import Draft202012Validator  # slow to import, and not needed at start-up

            values = _parsed(arguments)
            # Arguments that the item cannot hold go out as a function call, for the client to refuse in its own way.
            if values is not None and Draft202012Validator(builtin.parameters).is_valid(values):
                item = {"type": f"{tool.kind}_call", builtin.field: values | builtin.constants}
                return item | ({"execution": "client"} if tool.kind == "tool_search" else {})
        return {"type": "function_call", **named, "arguments": arguments or "{}"}


def chat_call(item: Json, path: str) -> Json:
    """The inverse of `Tools.call_item`. It needs no tools, since a past call's tool may no longer be on offer."""
    if item["type"] == "function_call":
        name, arguments = flat_name(item, path), required(item, "arguments", str, path)
    elif item["type"] == "custom_tool_call":
        name, arguments = flat_name(item, path), dump({"input": required(item, "input", str, path)}).decode()
    else:
        name = item["type"].removesuffix("_call")
        builtin = BUILTINS[name]
        values = required(item, builtin.field, dict, path)
        written = {key: value for key, value in values.items() if value not in (None, builtin.constants.get(key))}
        arguments = dump(written).decode()
    call_id = required(item, "call_id", str, path)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _function(definition: Json, path: str) -> Json:
    return present(
        description=optional(definition, "description", str, path),
        parameters=optional(definition, "parameters", dict, path) or {"type": "object", "properties": {}},
        strict=optional(definition, "strict", bool, path) or None,
    )


def _custom(definition: Json, path: str) -> Json:
    about = "The tool's whole input, as plain text. Whatever the description says about JSON, pass it in this field."
    form = optional(definition, "format", dict, path) or {}
    if form.get("type") == "grammar":
        about += f" It must match this {form.get('syntax')} grammar:\n{form.get('definition')}"
    properties = {"input": {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": ["input"]}
    return present(description=optional(definition, "description", str, path), parameters=parameters)


def _chosen(choice: Json, path: str) -> str:
    kind = required(choice, "type", str, path)
    return flat_name(choice, path) if kind in ("function", "custom") else kind


def _parsed(arguments: str) -> Json | None:
    """Without the nulls that models write for what they leave unset."""
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return pick(value, *value) if isinstance(value, dict) else None
