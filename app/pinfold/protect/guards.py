"""Guards: pins that bind the model's tool calls."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from pinfold.core.caches import erasable
from pinfold.core.guard_schema import looks_at, named_fields
from pinfold.core.json import Json
from pinfold.core.message import Call
from pinfold.core.pin import ACTIONS, Action, Guard, Pin
from pinfold.core.threads import is_heavy
from pinfold.protect.effects import (
    LONGEST_NAME,
    NOWHERE,
    SCRIPT_TOOL,
    Effects,
    ToolUse,
    Workplace,
    covers,
    effects_of,
    is_shell_or_file_tool,
    meanings,
)
from pinfold.protect.programs import (
    HAS_SUBCOMMANDS,
    UNKNOWN,
    Command,
    Deeds,
    FileUse,
    How,
    branch_after,
    command_of,
    joined,
    plain_flags,
    pushed_branches,
    statements_of,
)
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# Guards: pins that bind the model's tool calls.
#
# A call is first read into its effects, and each guard is matched against those. What cannot be read breaks every guard
# that it could break.


class Breach(NamedTuple):
    """Why a call breaks a rule, as `Violation` has it."""

    cause: str
    certain: bool = True


class Violation(NamedTuple):
    """The verdict on a call that is not allowed."""

    pin: Pin
    tool: str
    """The tool that was called, which for a script is the one inside it."""
    cause: str
    """A plain phrase, such as "it runs `git push origin main`". It may quote the call's arguments."""
    certain: bool = True
    """False if the call could not be read, and so only might break the guard."""
    action: Action = "block"
    typed: bool = False
    """Whether the rule is one that the user typed, of which the model is told before the user is asked."""


def may_be_slow(pins: Sequence[Pin], reply: Reply) -> bool:
    """Whether a check may run a schema or parse a long script, and so belongs off the event loop."""
    return any(pin.guard and (pin.guard.allow != "false" or is_heavy(code=len(reply.raw))) for pin in pins)


def violations(call: Call, pins: Sequence[Pin], place: Workplace = NOWHERE) -> list[Violation]:
    """Every guard that the call breaks, the strictest first. Without one, the call is allowed."""
    effects = effects_of(call)
    found = (_against(pin, pin.guard, call, effects, place) for pin in pins if pin.guard)
    return sorted(filter(None, found), key=lambda each: (ACTIONS.index(each.action), not each.certain))


def violation(call: Call, pins: Sequence[Pin], place: Workplace = NOWHERE) -> Violation | None:
    """The verdict on a call: the strictest guard that it breaks, or None if it is allowed."""
    return next(iter(violations(call, pins, place)), None)


def _against(pin: Pin, guard: Guard, call: Call, effects: Effects, place: Workplace) -> Violation | None:
    if guard.tool:
        tool, breach = _tool_breach(guard, call, effects)
    elif guard.command:
        tool, breach = call.name, surest(running(guard.command, effects.deeds, place), effects.deeds)
    else:
        tool, breach = call.name, surest(touching(guard.path, effects.deeds, place), effects.deeds)
    return Violation(pin, tool, *breach, guard.action) if breach else None


def _tool_breach(guard: Guard, call: Call, effects: Effects) -> tuple[str, Breach | None]:
    for use in effects.uses:
        if not covers(guard, use.names):
            continue
        if guard.allow == "false":
            how = "may not be used" if guard.action == "block" else "needs a go-ahead"
            return use.name, Breach(f"the tool {use.name[:100]} {how}")
        if _hides_what_counts(use, guard):
            return use.name, Breach(use.doubt, certain=False)
        if cause := _schema_error(guard, use):
            return use.name, Breach(cause if use.name == call.name else f"in {use.name[:100]}, {cause}")
    return call.name, Breach(effects.doubt, certain=False) if effects.doubt else None


def _hides_what_counts(use: ToolUse, guard: Guard) -> bool:
    return use.arguments is None or any(looks_at(json.loads(guard.allow), field) for field in use.computed)


def _schema_error(guard: Guard, use: ToolUse) -> str | None:
    from pinfold.protect.schemas import first_error  # slow to import, and most gateways have no such guard

    try:
        error = first_error(guard.allow, use.arguments)
    except TimeoutError:
        return "its arguments took too long to check; try shorter ones"
    except Exception:  # a schema that cannot be evaluated allows nothing
        return "the guard's schema could not be evaluated"
    return f"at {error.json_path}, {error.message[:300]}" if error else None


def surest(breaches: Iterable[Breach], deeds: Deeds) -> Breach | None:
    """The first breach that is certain, or else a doubt, which may be that the call cannot be read."""
    doubt = Breach(deeds.doubt, certain=False) if deeds.doubt else None
    for breach in breaches:
        if breach.certain:
            return breach
        doubt = doubt or breach
    return doubt


# ----------------------------------------------------------------------------------------------------------------------
# Guards on a command.

_DOES_NOT_PARSE = "the command does not parse, and"


@lru_cache(maxsize=512)
def _wanted(written: str) -> tuple[Command, dict[str, str]]:
    command = command_of([word for at, word in enumerate(shlex.split(written)) if word != "*" or not at])
    return command, plain_flags(command)


erasable(_wanted.cache_clear)


def running(written: str, deeds: Deeds, place: Workplace) -> Iterator[Breach]:
    """Each command of a call that has all the words of a guard's."""
    wanted, flags = _wanted(written)
    for at, command in enumerate(deeds.commands):
        if not fnmatchcase(command.program, wanted.program) or not all(_has(command, *flag) for flag in flags.items()):
            continue
        if command.program in HAS_SUBCOMMANDS and command.has("--help"):
            continue
        has_subcommand = wanted.program in HAS_SUBCOMMANDS and bool(wanted.operands)
        pairs = [(wanted.operands[0], _subcommands(command))] if has_subcommand else []
        if rest := wanted.operands[has_subcommand:]:
            given = [*command.operands[has_subcommand:], *filter(None, map(command.flags.get, flags))]
            if command.name == "git push":
                given = [*(command.operands[1:2] or ["origin"]), *pushed_branches(command, branch_at(at, deeds, place))]
            pairs += [(word, given) for word in rest]
        if all(any(_is_word(word, glob) for word in words) for glob, words in pairs):
            yield ran(command)
        elif all(any(_is_word(word, glob) or _may_be(word, glob) for word in words) for glob, words in pairs):
            what = "the branch" if command.name == "git push" else "each argument"
            yield Breach(f"`{command}` might be `{written}`. Spell out {what}", certain=False)


def ran(command: Command) -> Breach:
    return Breach(
        f"it runs `{command}`" if command.certain else f"{_DOES_NOT_PARSE} may run `{command}`", command.certain
    )


def branch_at(position: int, deeds: Deeds, place: Workplace) -> str | None:
    """The git branch on which one of a call's commands runs, if that is known."""
    branch = place.branch
    for command in deeds.commands[:position]:
        branch = branch_after(command, branch)
    return branch


def _has(command: Command, flag: str, value: str) -> bool:
    given = [command.flags[name] for name in command.flags if fnmatchcase(name, flag)]
    if not value:
        return bool(given)
    return any(
        fnmatchcase(word, value) or UNKNOWN in word for own in given for word in [own] * bool(own) or command.operands
    )


def _subcommands(command: Command) -> Sequence[str]:
    """The first operand, and the second too if the first may be the value of an option that is not known here."""
    if not command.operands or command.program == "git":
        return command.operands[:1]
    before = command.words[: command.words.index(command.operands[0])] if command.operands[0] in command.words else ()
    is_value = command.operands[0][:1] == "+" or (before and before[-1][:1] == "-" and "=" not in before[-1])
    return command.operands[: 2 if is_value else 1]


def _is_word(word: str, glob: str) -> bool:
    if "/" not in word + glob:
        return fnmatchcase(word, glob)
    path, wanted = joined("", word), joined("", glob)
    is_file = "." in wanted[1:]
    return fnmatchcase(word, glob) or fnmatchcase(path, wanted) or (is_file and fnmatchcase(path, f"*/{wanted}"))


def _may_be(word: str, glob: str) -> bool:
    return UNKNOWN in word and fnmatchcase(glob, word.replace(UNKNOWN, "*"))


# ----------------------------------------------------------------------------------------------------------------------
# Guards on a path.

CHANGES: tuple[How, ...] = ("write", "edit", "move", "delete", "restore")
_VERBS = {"read": "reads", "move": "moves", "delete": "deletes", "restore": "discards changes to"}
_HOME = re.compile(r"^(?:/home/[^/]+|/users/[^/]+|/root)(?=/|$)")
_MOST_PARTS = 64


def touching(glob: str, deeds: Deeds, place: Workplace, ways: Collection[How] = CHANGES) -> Iterator[Breach]:
    """Each file of a call that is, is within, or holds one that the glob names."""
    return (used(file) for file in deeds.files if file.how in ways and reaches(file, glob, deeds, place))


def used(file: FileUse) -> Breach:
    verb, path = _VERBS.get(file.how, "changes"), " ".join(file.path.replace(UNKNOWN, "…").split())[-200:]
    if UNKNOWN in file.path:
        return Breach(f"it {verb} a file whose name is computed. Spell out the path", certain=False)
    return Breach(f"it {verb} `{path}`" if file.certain else f"{_DOES_NOT_PARSE} it {verb} `{path}`", file.certain)


def reaches(file: FileUse, glob: str, deeds: Deeds, place: Workplace) -> bool:
    """Whether a use of a file bears on those that a glob names. Case is ignored, as some file systems ignore it.

    A name matches at any depth. A folder or a `*` might hold anything, so it counts only where the glob's own path,
    taken from the project's root, leads through it.
    """
    path, glob = joined(place.folder, file.path).lower(), joined("", glob).lower()
    root = (place.root or (deeds.folder if deeds.folder[:1] == "/" else "")).lower()
    whole = file.how not in ("read", "write", "edit")  # takes along all that a folder holds
    if "~" in (path[0], glob[0]):
        path, glob, root = (_HOME.sub("~", each) for each in (path, glob, root))
    wanted = _parts(glob)
    if glob[0] in "/~":
        # With no folder known, a relative path may start in any of the glob's.
        starts = [0] if path[0] in "/~" else [at for at, part in enumerate(wanted) if not _is_wild(part)]
        is_named = path[0] in "/~" or not _is_wild(path.partition("/")[0].replace(UNKNOWN, "*"))
        parts = _parts(path)
        return any(_meet(parts, wanted[at:], whole) for at in starts if is_named or at == len(wanted) - 1)
    wanted = wanted[1:] if wanted[:1] == ["**"] and wanted[1:] else wanted
    if whole and (f"{root}/".startswith(f"{path.rstrip('/')}/") or not path.strip("./")):
        return True
    if place.root and path.startswith("/tmp/") and not root.startswith("/tmp/"):
        return False
    inside = path.removeprefix(f"{root}/") if root else path
    parts = _parts(inside if place.root else path)
    top = len(parts) - len(_parts(inside))
    named = (at for at, part in enumerate(parts) if at == top or part.strip("*?"))
    return any(_meet(parts[at:], wanted, whole) for at in named)


def _parts(path: str) -> list[str]:
    """A computed name might be any. A computed folder above it is taken to be some other."""
    *folders, name = ("**/*" if path.rpartition("/")[2] == UNKNOWN else path).split("/")
    if path.endswith(f"/{UNKNOWN}"):
        folders = [*path.split("/")[:-1], "**"]
    parts = [part for part in (*folders, name.replace(UNKNOWN, "*")) if part not in ("", ".")]
    return parts[-_MOST_PARTS:]


def _is_wild(part: str) -> bool:
    return "*" in part or "?" in part


def _meet(path: Sequence[str], glob: Sequence[str], whole: bool) -> bool:
    """Whether the path, which may itself be a glob, can be or lie within what the glob names."""
    states, seen = [(0, 0)], set()
    while states:
        if (state := states.pop()) in seen:
            continue
        seen.add(state)
        at, to = state
        if to == len(glob) or (at == len(path) and whole and "**" not in path):
            return True
        if glob[to] == "**":
            states += [(at, to + 1), *([(at + 1, to)] if at < len(path) else [])]
        elif at < len(path) and path[at] == "**":
            is_file = to == len(glob) - 1 and "." in glob[to]
            states += [(at + 1, to), *([] if is_file else [(at, to + 1)])]
        elif at < len(path) and _same_part(path[at], glob[to], hidden_too="**" in path):
            states.append((at + 1, to + 1))
    return False


def _same_part(part: str, glob: str, *, hidden_too: bool) -> bool:
    may_expand = _is_wild(part) and (hidden_too or part[0] == "." or glob[0] != ".")
    return part == glob or fnmatchcase(part, glob) or (may_expand and fnmatchcase(glob, part))


# ----------------------------------------------------------------------------------------------------------------------
# Calls that would change pinfold itself.

_MANAGING = (
    *(f"pinfold pin {verb}" for verb in ("update", "release")),
    *(f"pinfold holds {verb}" for verb in ("approve", "deny")),
    *(f"pinfold key {verb}" for verb in ("admin", "create", "revoke")),
    *("pinfold pin add --name", "pinfold erase"),
)
_OWN_ROUTE = re.compile(r"/(?:api/v1|ui)/(?:pins|holds)\b")
_FETCHERS = ("curl", "wget", "http", "xh")
# These inherit the run's address, where what they send counts as typed by the user.
_SPEAKERS = (*_FETCHERS, "claude", "codex", "opencode", "pi", "qwen", "aider")
_DROPS_RULE = re.compile(r"pinfold\s+drop\b", re.I)
_SENDS = ("-d", "--data", "--data-raw", "--data-binary", "--json", "-F", "--post-data", "--method")
_KEY_VARIABLE = "PINFOLD_ADMIN_KEY"


def tampering(call: Call, own: Sequence[str], secret: Sequence[str], place: Workplace = NOWHERE) -> str | None:
    """How a call plainly changes pinfold's own pins, holds, config or data, or reads its admin key, as a phrase.

    `own` are the absolute paths of its files and folders, and `secret` those of the files that hold the key.
    """
    deeds = effects_of(call).deeds
    breaches = [breach for command in _MANAGING for breach in running(command, deeds, place)]
    for command in deeds.commands:
        method = command.flags.get("-X") or command.flags.get("--request") or "GET"
        writes = method.upper() != "GET" or command.has(*_SENDS) or {"POST", "PUT", "DELETE"} & {*command.operands}
        is_request = command.program in _FETCHERS and any(map(_OWN_ROUTE.search, command.words))
        if (is_request and writes) or (command.program == "printenv" and _KEY_VARIABLE in command.operands):
            breaches.append(ran(command))
        if command.program in _SPEAKERS and any(map(_DROPS_RULE.search, [*command.words, command.stdin])):
            breaches.append(ran(command))
    if _KEY_VARIABLE in deeds.variables:
        breaches.append(Breach(f"it reads `{_KEY_VARIABLE}`"))
    opened = [
        FileUse("write" if statements_of(command) else "read", joined(command.folder, path))
        for command in deeds.commands
        if command.program.startswith("sqlite")
        for path in command.operands[:1]
    ]
    for file in (*deeds.files, *opened):
        is_placed = place.folder or file.path[0] in "/~" or "pinfold" in file.path
        paths = secret if file.how == "read" else [*own, *secret]
        # Clearing out the project around a config file is no attempt on the file.
        named = file if "pinfold" in file.path.lower() else file._replace(how="write")
        if (
            is_placed
            and not _is_wild(file.path.partition("/")[0])
            and any(reaches(named, path, deeds, place) for path in paths)
        ):
            breaches.append(used(file))
    return next((breach.cause for breach in breaches if breach.certain), None)


# ----------------------------------------------------------------------------------------------------------------------
# Compares a guard with the tools that a client offers, since one with a misspelt name stops nothing.

Offer = Mapping[str, frozenset[str] | None]
"""Each tool's name, with those of its arguments. None where the client does not list them."""

# The tools of a script are declared in its description: a heading for each, and then a TypeScript signature.
_HEADING = re.compile(r"^### `([^`\n]+)`", re.MULTILINE)
_FIELD = re.compile(r'[{;\n]\s*"?([\w$-]+)"?\??: ')
_MOST_LISTED = 12


def offer_of(tools: Iterable[Json]) -> Offer:
    """Reads a chat request's `tools`."""
    offer: dict[str, frozenset[str] | None] = {}
    for tool in tools:
        function = tool.get("function") or tool.get("custom")
        if not isinstance(function, dict) or len(name := str(function.get("name"))) > LONGEST_NAME:
            continue
        offer[name] = _fields(function.get("parameters"))
        if SCRIPT_TOOL in meanings(name):
            _, *sections = _HEADING.split(str(function.get("description")))
            for inner, text in zip(sections[::2], sections[1::2], strict=True):
                signature = text.partition("(args: ")[2].partition("): Promise")[0]
                fields = ["input"] if "(input: string)" in text else _FIELD.findall(signature)
                offer[inner[:LONGEST_NAME]] = frozenset(fields) or None
    return offer


def _fields(parameters: Any) -> frozenset[str] | None:
    if not isinstance(parameters, dict) or parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return None
    properties = parameters.get("properties")
    return frozenset(properties) if properties and isinstance(properties, dict) else None


def mismatch(guard: Guard, offers: Iterable[Offer]) -> str | None:
    """What the guard names that none of these offers has, as a phrase. None also if no tool was offered at all."""
    tools = [(name, meanings(name), fields) for offer in offers for name, fields in offer.items()]
    if not tools:
        return None
    if not guard.tool:
        if any(is_shell_or_file_tool(name, fields) for name, _, fields in tools):
            return None
        return f"the client offered no shell or file tool. It offered {_listed(name for name, _, _ in tools)}"
    idle = [glob for glob in guard.globs if not any(covers(Guard(glob, ""), names) for _, names, _ in tools)]
    if idle:
        offered = _listed(name for name, _, _ in tools)
        return f"{_listed(idle)} matches no tool that the client offered. It offered {offered}"
    covered = [fields for _, names, fields in tools if covers(guard, names)]
    known = {field for fields in covered for field in fields or ()}
    if None not in covered and (unknown := named_fields(json.loads(guard.allow)) - known):
        return f"no tool that it covers has the argument {_listed(unknown)}. They have {_listed(known)}"
    return None


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return ", ".join(f"`{name[:100]}`" for name in ordered[:_MOST_LISTED]) + rest
