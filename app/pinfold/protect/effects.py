"""What a tool call does, as far as its text shows. Guards match this, and never the call itself."""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct

from pinfold.core.caches import erasable
from pinfold.core.json import Json
from pinfold.core.message import SYSTEM_ROLES, Call, Message
from pinfold.core.pin import Guard
from pinfold.protect.programs import UNKNOWN, Deeds, FileUse, How, branch_after, each_of, joined, patched, statements_in

# ----------------------------------------------------------------------------------------------------------------------
# The tools that a client might take a call's name to mean, and the guards that cover them.

LONGEST_NAME = 1100
"""No client API allows a longer one. Reading every part of a name takes time that grows with its square."""

# Clients put a namespace or a server before a tool's name: `crm__purge`, `functions.purge`, `crm:purge`, `crm/purge`.
_SEPARATOR = re.compile(r"(?<=__)|(?<=[.:/])")
# Models can leave a template's tokens or a counter after it, which clients cut off: `purge<|channel|>`, `purge:0`.
_TRAILER = re.compile(r":\d+$|[^\w.:/-]")
_WORD_BREAK = re.compile(r"[_.:/-]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def meanings(name: str) -> set[str]:
    """The name in lower case and in snake case, alone and without each prefix or trailer that a client may remove."""
    whole = name.strip()
    bare = _TRAILER.split(whole.strip("\"'`"), maxsplit=1)[0]
    spellings = {whole, bare, bare.replace("-", "_")}
    starts = {(spelling, 0) for spelling in spellings}
    starts |= {(spelling, found.end()) for spelling in spellings for found in _SEPARATOR.finditer(spelling)}
    names = {spelling[start:] for spelling, start in starts}
    return {form for name in names for form in _forms(name)}


def covers(guard: Guard, names: set[str]) -> bool:
    """Whether the guard is for a tool with these `meanings`."""
    return any(fnmatchcase(name, form) for glob in guard.globs for form in _forms(glob) for name in names)


def words_of(name: str) -> list[str]:
    """The words of a tool's name, with those of its namespace."""
    return _WORD_BREAK.sub(" ", _TRAILER.split(name.strip().strip("\"'`"), maxsplit=1)[0]).lower().split()


def _forms(name: str) -> set[str]:
    """`deleteMail`, `delete-mail` and `Delete_Mail` have a form in common. A glob's `[a-z]` is no pair of words."""
    return {name.lower()} if "[" in name else {name.lower(), _WORD_BREAK.sub("_", name).lower()}


# ----------------------------------------------------------------------------------------------------------------------
# The uses of tools within one call: itself, and those that its script makes.

SCRIPT_TOOL = "exec"
_WRITE_PLAINLY = 'Write each call plainly, as `await tools.NAME({field: "value"})`, with its values spelt out'


class ToolUse(Struct, frozen=True, dict=True):
    """One use of a tool: the call itself, or one that its script makes."""

    name: str
    arguments: Json | None
    """None if they cannot be read."""
    doubt: str = ""
    """Why its arguments, or those in `computed`, cannot be read. For the model."""
    computed: frozenset[str] = frozenset()
    """The arguments that are there, but whose values are known only when a script runs."""
    text: str = ""
    """What stood in place of the arguments, if it is no JSON at all. A custom tool takes such a text."""

    @cached_property
    def names(self) -> set[str]:
        return meanings(self.name)

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.name)


class Effects(Struct, frozen=True, dict=True):
    uses: tuple[ToolUse, ...] = ()
    doubt: str = ""
    """Why the call might also do anything else. For the model."""

    @property
    def deeds(self) -> Deeds:
        """Read on first use. Before Python 3.12, `cached_property` would make every other turn wait meanwhile."""
        if not (deeds := self.__dict__.get("read")):
            deeds = Deeds(doubt=self.doubt)
            for use in self.uses:
                _add_deeds(use, deeds)
            self.__dict__["read"] = deeds
        return deeds


@lru_cache(maxsize=4)  # guards, typed rules and the check for tampering ask in turn
def effects_of(call: Call) -> Effects:
    if not 0 < len(call.name) <= LONGEST_NAME:
        return Effects(doubt="its name is missing or too long, so it cannot be checked")
    use = _direct_use(call)
    # A custom tool's text comes bare from a chat backend, and as `input` from the others.
    script = call.arguments if use.arguments is None else use.arguments.get("input")
    if not isinstance(script, str) or SCRIPT_TOOL not in use.names:
        return Effects((use,))
    from pinfold.protect.scripts import Unreadable, calls_in  # most gateways never see a script

    try:
        calls = calls_in(script)
        if any(len(inner.name) > LONGEST_NAME for inner in calls):
            raise Unreadable("a tool's name is too long")
    except Unreadable as why:
        return Effects((use,), f"the script's calls cannot be read, since {why}. {_WRITE_PLAINLY}")
    uses = [use]
    for name, arguments, computed in calls:
        what = ", ".join(f"`{field[:100]}`" for field in sorted(computed)[:5]) or "the arguments"
        doubt = f"the script computes {what}, so the call cannot be checked. {_WRITE_PLAINLY}"
        uses.append(ToolUse(name, arguments, doubt if computed or arguments is None else "", computed))
    return Effects(tuple(uses))


erasable(effects_of.cache_clear)


def _direct_use(call: Call) -> ToolUse:
    try:
        arguments = json.loads(call.arguments or "{}", object_pairs_hook=_no_repeats, parse_constant=_no_constant)
    except (ValueError, RecursionError):
        text = "" if call.arguments.lstrip().startswith("{") else call.arguments
        return ToolUse(call.name, None, "its arguments are not valid JSON", text=text)
    if not isinstance(arguments, dict):
        return ToolUse(call.name, None, "its arguments are not a JSON object")
    return ToolUse(call.name, arguments)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so the client might run what the guard did not see."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a repeated key")
    return dict(pairs)


def _no_constant(name: str) -> None:
    raise ValueError(name)  # NaN is below no ceiling and above none


# ----------------------------------------------------------------------------------------------------------------------
# Every client's shell, file and database tools, known by the words in their names and by their arguments.

_SHELL_WORDS = each_of("bash shell sh zsh powershell terminal command commands cmd monitor stdin")
_COMMAND_FIELDS = ("command", "cmd", "commands", "CommandLine")
_SHELL_FIELDS = (*_COMMAND_FIELDS, "chars", "script", "code", "input")
_FOLDER_FIELDS = ("workdir", "cwd", "working_directory", "directory", "dir_path")
_PATH_FIELD = re.compile(r"(?i)\w*paths?|(\w+_)?files?|targetfile|file_?name")
_ENDS_OF_A_MOVE = ("source", "destination")
_PATCH_FIELDS = ("input", "patch", "patchText", "diff")
_SQL_WORDS = each_of("sql db database postgres postgresql mysql sqlite bigquery snowflake duckdb supabase")
_FILE_VERBS: dict[str, How] = {
    **dict.fromkeys(["delete", "remove", "rm", "trash", "unlink"], "delete"),
    **dict.fromkeys(["move", "rename", "mv"], "move"),
    **dict.fromkeys(["read", "view", "cat", "open", "grep"], "read"),
    **dict.fromkeys(["write", "create", "append", "patch", "save", "copy"], "write"),
    **dict.fromkeys(["edit", "multiedit", "editor", "replace", "insert", "update"], "edit"),
}
_FILE_NOUNS = each_of("file files filesystem directory folder")
_ABOUT_A_FILE = each_of("comment review issue")  # such a tool names a path, and leaves the file alone


def is_shell_or_file_tool(name: str, fields: frozenset[str] | None) -> bool:
    """Whether a tool that a client offers is one whose calls are read into commands or files."""
    words = set(words_of(name))
    on_files = words & _FILE_VERBS.keys() and (fields is None or any(map(_PATH_FIELD.fullmatch, fields)))
    return bool(words & {*_SHELL_WORDS, "patch", SCRIPT_TOOL} or on_files or set(fields or ()) & {*_COMMAND_FIELDS})


def _file_verb(use: ToolUse) -> How | None:
    verbs = (_FILE_VERBS[word] for word in use.words if word in _FILE_VERBS)
    return next(verbs, None) if _ABOUT_A_FILE.isdisjoint(use.words) else None


def is_on_files(use: ToolUse) -> bool:
    """Whether a use is read into the files that it names, be the tool the client's own or an MCP server's."""
    how = _file_verb(use)
    return bool(how and any(path for _, path in _files(how, use.arguments or {}, use.words)))


def _add_deeds(use: ToolUse, deeds: Deeds) -> None:
    is_shell = not _SHELL_WORDS.isdisjoint(use.words)
    how = _file_verb(use)
    if use.arguments is None and not use.text:
        if is_shell:
            deeds.doubt = use.doubt
        elif how and (len(use.words) == 1 or {"file", "patch", "edit"} & {*use.words}):
            deeds.files.append(FileUse(how, UNKNOWN))
        return
    arguments = use.arguments if use.arguments is not None else {"input": use.text}
    arguments = arguments | dict.fromkeys(use.computed, UNKNOWN)
    for name in ("action", "operation"):  # as the Responses API nests them for its own shell and patch tools
        arguments = arguments | inner if isinstance(inner := arguments.get(name), dict) else arguments
    folder = next((joined("", value) for name in _FOLDER_FIELDS for value in _texts(arguments.get(name))), "")
    if how and (not is_shell or "file" in use.words):
        files = list(_files(how, arguments, use.words))
        if not files and folder and not _FILE_NOUNS.isdisjoint(use.words):  # the folder is then what it works on
            files, folder = [(how, folder)], ""
        deeds.files += [FileUse(how, joined(folder, path)) for how, path in files if path]
        if files:
            deeds.folder = folder or deeds.folder
            return
    deeds.folder = folder or deeds.folder
    is_sql = not _SQL_WORDS.isdisjoint(use.words) or use.words[-1:] == ["query"]
    for name, value in arguments.items():
        if name in ("sql", "statement", "statements") or (is_sql and name in ("query", "queries", "command", "input")):
            deeds.statements += [statement for text in _texts(value) for statement in statements_in(text)]
        elif name in (_SHELL_FIELDS if is_shell else _COMMAND_FIELDS):
            from pinfold.protect.shell import read_shell  # most gateways have no guard that needs the parser

            is_argv = isinstance(value, list) and name != "commands" and len(value) > 1
            for line in [_texts(value)] if is_argv else _texts(value):
                read_shell(line, folder, deeds)
            if name in use.computed:
                deeds.doubt = use.doubt


def _texts(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each]


def _files(how: How, arguments: Json, words: Sequence[str]) -> Iterator[tuple[How, str]]:
    # An editor says in an argument what it is to do, such as `view` or `delete_file`.
    asked = words_of(" ".join(_texts(arguments.get("command") or arguments.get("type")))[:100])
    how = next((_FILE_VERBS[word] for word in asked if word in _FILE_VERBS), how)
    how = "write" if arguments.get("old_string") == "" else how  # some edit tools make a new file so
    for name, value in arguments.items():
        if "patch" in words and name in _PATCH_FIELDS:
            yield from patched("\n".join(_texts(value)))
            if value == UNKNOWN:
                yield "write", UNKNOWN
        elif _PATH_FIELD.fullmatch(name[:100]) or (name in _ENDS_OF_A_MOVE and not _FILE_NOUNS.isdisjoint(words)):
            is_copied = how == "write" and name.startswith("source")
            yield from (("read" if is_copied else how, path) for path in _texts(value))


# ----------------------------------------------------------------------------------------------------------------------
# Where an agent works, as far as its conversation shows.

_FOLDER = re.compile(r"(?:orking directory: *|<cwd>)((?:/|[A-Za-z]:)[^\n<]*)")
_BRANCH = re.compile(
    r"^(?:On branch |Current branch: |Switched to (?:a new )?branch '|Already on '|\[(?=\S+ [0-9a-f]{7,}\])"
    r"|## (?=\S+\.\.\.))([^\s']+?)(?:\.\.\.|[\s']|$)",
    re.M,
)


class Workplace:
    """The folder and the git branch that a conversation shows. Each is looked for only when a guard asks."""

    def __init__(self, messages: Sequence[Message] = (), folder: str = "") -> None:
        """`folder` counts if the messages name none."""
        self._messages, self._default = messages, folder and joined("", folder)

    @cached_property
    def _folders(self) -> list[str]:
        stated = (message.text for message in self._messages if message.role in (*SYSTEM_ROLES, "user"))
        texts = (text for text in stated if "orking directory:" in text or "<cwd>" in text)
        return [joined("", path.strip()) for text in texts for path in _FOLDER.findall(text)] or [self._default]

    @property
    def root(self) -> str:
        """The folder in which the client started, or nothing if it does not say."""
        return self._folders[0]

    @property
    def folder(self) -> str:
        return self._folders[-1]

    def has_read(self, path: str) -> bool:
        """Whether the agent has read a file, which shows that it exists."""
        name, path = path.rpartition("/")[2], joined(self.folder, path)
        calls = (call for message in self._messages for call in message.calls if name in call.arguments)
        files = (file for call in calls for file in effects_of(call).deeds.files)
        return any(file.how == "read" and joined(self.folder, file.path) == path for file in files)

    @cached_property
    def branch(self) -> str | None:
        results: list[str] = []
        for message in reversed(self._messages):
            if message.role == "tool":
                results.insert(0, message.text)
            elif message.calls:
                if (shown := _branch_shown(message.calls, results)) != "":
                    return shown
                results = []
        told = (message.text for message in self._messages if message.role in (*SYSTEM_ROLES, "user"))
        return next((found[1] for text in told if (found := re.search(r"^Current branch: (\S+)", text, re.M))), None)


def _branch_shown(calls: Sequence[Call], results: Sequence[str]) -> str | None:
    """The branch that one step shows. Empty if it says nothing of one, and None if it may have left the known one."""
    about_git = (call for call in calls if "git" in call.arguments or "gh pr" in call.arguments)
    commands = [command for call in about_git for command in effects_of(call).deeds.commands]
    if not any(command.program in ("git", "gh") for command in commands):
        return ""
    output = "\n".join(results)
    if shown := _BRANCH.findall(output):
        return str(shown[-1])
    asks = commands[-1].has("--show-current") or (commands[-1].has("--abbrev-ref") and "HEAD" in commands[-1].operands)
    if asks and len((last := output.strip().rpartition("\n")[2]).split()) == 1:
        return last
    return None if any(branch_after(command, "") != "" for command in commands) else ""


NOWHERE = Workplace()
