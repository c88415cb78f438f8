"""Tools that OpenAI defines and the client runs. Other models were not trained on them, so each gets a description."""

from typing import NamedTuple

from pinfold.core.json import Json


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
