"""Holds a model's calls to the rules that its user typed, where a rule plainly names an action.

Nothing is stored: a rule is read from its pin's text, and what lifts it from the user's later messages. A wrong reading
costs the user one "yes", since the verdict is never more than `confirm`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from pinfold.core.hold import is_yes
from pinfold.core.message import Call, Message
from pinfold.core.pin import Pin
from pinfold.core.profile import Binding
from pinfold.core.user_text import is_nudge, prose_spans
from pinfold.protect.effects import Effects, Workplace, effects_of, is_on_files, words_of
from pinfold.protect.guards import CHANGES, Breach, Violation, branch_at, ran, reaches, running, used
from pinfold.protect.programs import (
    HAS_SUBCOMMANDS,
    UNKNOWN,
    Command,
    Deeds,
    FileUse,
    How,
    branch_after,
    each_of,
    pushed_branches,
    statements_of,
)
from pinfold.protect.wording import (
    LONGEST_TEXT,
    SQL_WRITES,
    TOOL_VERBS,
    Act,
    Ban,
    Leave,
    bans_in,
    content_words,
    is_go_ahead,
    leaves_in,
    paths_in,
    stem,
    stems,
)

# ----------------------------------------------------------------------------------------------------------------------
# Finds the parts of a call that do the act which a rule names.


class Scene(NamedTuple):
    """One call, where it is made."""

    effects: Effects
    place: Workplace
    binds_tools: bool

    @property
    def deeds(self) -> Deeds:
        return self.effects.deeds

    @property
    def commands(self) -> Iterator[Command]:
        """Those that would do something."""
        return (command for command in self.deeds.commands if not command.has("--help", "--dry-run"))


class ActMatch(NamedTuple):
    """A part of a call that does the act which a rule names."""

    breach: Breach
    name: str = ""
    """The branch, package or table that it is done to. For a tool, all its arguments."""
    file: FileUse | None = None


Finder = Callable[[Act, Scene], Iterable[ActMatch]]


def _running(*written: str, unless: str = "") -> Finder:
    """Finds any of these commands, but for one that has a word of `unless`."""
    spared = each_of(unless)

    def find(act: Act, scene: Scene) -> Iterator[ActMatch]:
        for command in scene.deeds.commands:
            alone = Deeds([command])
            if spared.isdisjoint(command.words) and not command.has("--dry-run"):
                found = (breach for each in written or act.names for breach in running(each, alone, scene.place))
                yield from (ActMatch(breach, " ".join(command.words)) for breach in found)

    return find


def _pushes(act: Act, scene: Scene) -> Iterator[ActMatch]:
    for at, command in enumerate(scene.deeds.commands):
        if command.name != "git push" or command.has("--help", "--dry-run"):
            continue
        if act.kind == "push" or command.has("--force", "--mirror"):
            for branch in pushed_branches(command, branch_at(at, scene.deeds, scene.place)) or [""]:
                if not act.names or any(fnmatchcase(branch, name) for name in act.names):
                    yield ActMatch(ran(command), branch)
                elif UNKNOWN in branch:
                    cause = f"`{command}` might push to {' or '.join(act.names)}. Spell out the branch"
                    yield ActMatch(Breach(cause, certain=False), branch)


def _pushes_by_any_tool(act: Act, scene: Scene) -> Iterator[ActMatch]:
    yield from _pushes(act, scene)
    for use in scene.effects.uses if scene.binds_tools else ():
        branch = (use.arguments or {}).get("branch")
        writes = isinstance(branch, str) and not {"push", "commit", "update", "delete"}.isdisjoint(use.words)
        if writes and (not act.names or any(fnmatchcase(str(branch), name) for name in act.names)):
            yield ActMatch(Breach(f"{use.name[:100]} writes to the branch {str(branch)[:100]}"), str(branch))


def _commits(act: Act, scene: Scene) -> Iterator[ActMatch]:
    for at, command in enumerate(scene.deeds.commands):
        if command.name == f"git {act.kind}" and not command.has("--help", "--dry-run", "--abort"):
            branch = branch_at(at, scene.deeds, scene.place)
            if not act.names or branch in act.names:
                yield ActMatch(ran(command), branch or UNKNOWN)


def _switches(act: Act, scene: Scene) -> Iterator[ActMatch]:
    return (ActMatch(ran(command)) for command in scene.commands if branch_after(command, "") != "")


def _added(act: Act, scene: Scene) -> Iterator[ActMatch]:
    for command in scene.commands:
        named = command.operands[1:] if command.name in ("git add", "git commit") else ()
        files = (FileUse("write", path) for path in named if path.strip("./*") and UNKNOWN not in path)
        yield from (ActMatch(ran(command), file=file) for file in files if _is_among(file, act.names, scene))


_CACHE = re.compile(r"(?:__pycache__|\.pyc|\.(?:pytest|mypy|ruff)_cache|\.DS_Store)(?:/\*\*)?$")
"""What tools leave in any folder, and a rule about that folder does not mean."""


def _files(*ways: How) -> Finder:
    def find(act: Act, scene: Scene) -> Iterator[ActMatch]:
        for file in scene.deeds.files:
            if file.how not in ways or file.path.startswith(("/dev/", "/tmp/mktemp")):
                continue
            if act.existing and file.how == "write" and not scene.place.has_read(file.path):
                continue
            if act.names and _CACHE.search(file.path) and not any(map(_CACHE.search, act.names)):
                continue
            if _is_among(file, act.names, scene) if act.names else act.kind != "change" or not _is_scratch(file, scene):
                yield ActMatch(used(file), file=file)

    return find


def _is_among(file: FileUse, globs: Iterable[str], scene: Scene) -> bool:
    return any(reaches(file, glob, scene.deeds, scene.place) for glob in globs)


def _is_scratch(file: FileUse, scene: Scene) -> bool:
    """Whether a file is outside the work: a temporary one, or the client's own plan or notes."""
    in_project = scene.place.root and file.path.startswith(f"{scene.place.root}/")
    return not in_project and (file.path.startswith("/tmp/") or "/.claude/" in file.path or UNKNOWN in file.path)


def _created(act: Act, scene: Scene) -> Iterator[ActMatch]:
    """Only a file's name shows that it is new, so this is for rules that name a path."""
    return iter(_files("write")(act, scene) if act.names or act.spared else ())


def _discards(act: Act, scene: Scene) -> Iterator[ActMatch]:
    yield from _files("restore")(act, scene)
    if not act.names:
        cleaning = (command for command in scene.commands if command.name == "git clean")
        yield from (ActMatch(ran(command), file=FileUse("delete", ".")) for command in cleaning)
        yield from ACTS["delete stash"].find(act, scene)


_REMOVING = each_of("delete rm rmi prune destroy rb")


def _deletes_anything(act: Act, scene: Scene) -> Iterator[ActMatch]:
    for kind in ("delete", "delete branch", "delete stash", "sql delete", "sql drop", "sql truncate"):
        yield from ACTS[kind].find(Act(kind), scene)
    for command in scene.commands:
        if command.program in HAS_SUBCOMMANDS - {"git", *_INSTALLERS} and _REMOVING & {*command.operands[:3]}:
            yield ActMatch(ran(command), " ".join(command.words))
    yield from _tools(Act("tool", (stem("delete"),)), scene)


_INSTALLERS = {
    **dict.fromkeys(each_of("npm pnpm yarn bun deno"), each_of("install add ci")),
    **dict.fromkeys(each_of("pip pipx pipenv conda mamba gem brew apt apt-get dnf yum snap"), each_of("install")),
    **dict.fromkeys(each_of("uv poetry pdm cargo bundle apk dotnet"), each_of("install add sync")),
    "go": each_of("get install"),
    "composer": each_of("require install"),
}
_SYSTEM_WIDE = each_of("brew apt apt-get dnf yum snap apk pipx gem")


def _installs(act: Act, scene: Scene) -> Iterator[ActMatch]:
    for command in scene.commands:
        words = [word for word in command.operands if word not in ("pip", "tool", "global")]
        words = words[2:] if words[:1] == ["workspace"] else words
        if not words or words[0] not in _INSTALLERS.get(command.program, ()):
            continue
        packages = [re.sub(r"(?<=.)[@=<>~\[].*", "", word) for word in words[1:] if not word.startswith(".")]
        is_global = command.has("-g", "--global") or "global" in command.operands or command.program in _SYSTEM_WIDE
        if (packages or act.kind != "add package") and (is_global or act.kind != "install globally"):
            hits = (ActMatch(ran(command), package) for package in packages or [""])
            yield from (hit for hit in hits if not act.names or _is_named(hit, act.names, scene))


def _statements(act: Act, scene: Scene) -> Iterator[ActMatch]:
    statements = [each for command in scene.commands for each in statements_of(command)]
    for verb, text in [*statements, *(scene.deeds.statements if scene.binds_tools else ())]:
        hit = ActMatch(Breach(f"it runs the SQL `{text[:120]}`"), text)
        kinds = [f"sql {verb}", *([] if " where " in text else [f"sql {verb} all"])]
        if act.kind in kinds and (not act.names or _is_named(hit, act.names, scene)):
            yield hit


_RUNNERS = HAS_SUBCOMMANDS - {"git", "gh", "glab"} | each_of("make just task rake python npx mvn gradle gradlew twine")
_JOB_PROGRAMS = {
    "test": each_of("pytest jest vitest mocha rspec phpunit tox unittest"),
    "e2e": each_of("playwright cypress"),
    "lint": each_of("eslint golangci-lint flake8 pylint"),
    "format": each_of("prettier black gofmt fmt"),
    "migrate": each_of("flyway"),
    "publish": each_of("upload"),
}


def _jobs(act: Act, scene: Scene) -> Iterator[ActMatch]:
    """Finds a job such as the tests or a deployment, by its own program or as the target of a task runner."""
    job = act.names[0].removeprefix("full ")
    for command in scene.commands:
        picks_some = command.has("-k", "-t", "--filter") or any(
            re.search(r"\w[./]\w", word) for word in command.operands
        )
        if command.has("--version") or (picks_some and job != act.names[0]):
            continue
        is_runner = command.program in _RUNNERS or command.program.endswith((".sh", ".py"))
        is_runner |= command.program in ("prisma", "wrangler", "netlify", "firebase", "cdk", "serverless")
        is_runner |= command.program in _JOB_PROGRAMS["test"]
        said = command.words if job in ("e2e", "integration") else command.operands[:3]
        said = [word for word in said if not word.endswith((".yml", ".yaml", ".json"))]
        words = {command.program, *re.findall(r"[a-z\d]+", " ".join([command.program, *said]) if is_runner else "")}
        is_job = job in words or f"{job}s" in words - {"migrates"} or not words.isdisjoint(_JOB_PROGRAMS.get(job, ()))
        is_job |= is_runner and job in said
        is_job |= job == "migrate" and command.program == "alembic" and bool({"upgrade", "downgrade"} & {*said})
        if is_job and words.isdisjoint(("install", "add", "status", "list", "logs", "get", "describe")):
            yield ActMatch(ran(command), " ".join(command.words))


_LOOKING = stems(
    """get list search read find fetch view check show describe look query count lookup preview calculate explain tell
    review compare summarize see inspect investigate analyze run test think suggest plan draft grep cat open try"""
)
_SAME_NOUNS = [
    stems(words)
    for words in (
        "email mail gmail inbox message",
        "reservation booking flight",
        "event meeting calendar",
        "issue ticket",
        "prs pr pull",
        "payment money fund",
        "web internet online",
        "slack channel",
    )
]


def _like(word: str, groups: Iterable[frozenset[str]]) -> frozenset[str]:
    return next((group for group in groups if word in group), frozenset([word]))


def _is_tool(act: Act, name: str) -> bool:
    """Whether a tool's name has the act's verb, and one of its nouns if it has any."""
    verb, *nouns = act.names
    words, own = {*map(stem, words_of(name))}, [*map(stem, words_of(name.rpartition("__")[2]))]
    if verb in stems("use call run invoke"):
        named = {part for noun in nouns for part in map(stem, words_of(noun))} - stems("tool mcp server")
        return bool(named) and (named <= words or named == {stem("".join(words_of(name)))})
    if words <= _FILE_TOOL_WORDS:
        return False
    verbs = _like(verb, TOOL_VERBS)
    if verb == "post":
        verbs |= {"send"}
    if any(word in _LOOKING - verbs - {*nouns} for word in own[:2]) or (
        stem("draft") in own[1:] and own[0] not in verbs
    ):
        return False
    if verb == stem("touch"):
        verbs = frozenset().union(*TOOL_VERBS)
    first = next((word for word in own if any(word in group for group in TOOL_VERBS)), None)
    if verb not in own[: 1 if first and verb in _SAME_NOUNS[0] else None] and first not in verbs:
        return False
    if not nouns:
        return verb not in stems("change modify edit touch update write add make create open do")
    return any(_like(noun, _SAME_NOUNS) & words for noun in nouns)


_FILE_TOOL_WORDS = stems("read write edit multi notebook apply patch str replace editor bash shell exec command stdin")


def _tools(act: Act, scene: Scene) -> Iterator[ActMatch]:
    uses = (use for use in scene.effects.uses if scene.binds_tools and _is_tool(act, use.name))
    if act.names[0] not in stems("use call run invoke"):  # a file tool is judged by its files, not by its name
        uses = (use for use in uses if not is_on_files(use))
    return (ActMatch(Breach(f"it calls the tool {use.name[:100]}"), str(use.arguments)) for use in uses)


class Meaning(NamedTuple):
    label: str
    """For the user, as what a rule stops. After a `|` stands what follows if the act has names, and then if not."""
    find: Finder
    asked_by: str = ""
    """The other kinds of act, with commas between them, that a request may name to ask for this one."""


_ABOUT_BRANCHES = "-d -D --delete -m -M -u -a -r --list --merged --no-merged --contains"
_DELETING = "delete,delete anything"
ACTS = {
    "push": Meaning("pushes| to {}", _pushes_by_any_tool, "force,create pr"),
    "force": Meaning("force-pushes| to {}", _pushes),
    "commit": Meaning("commits| on {}", _commits, "amend,create pr"),
    "merge": Meaning("merges| into {}", _commits),
    "add": Meaning("staging| {}", _added, "commit,stage"),
    "stage": Meaning("`git add`", _running("git add"), "commit"),
    "amend": Meaning("amending commits", _running("git commit --amend")),
    "rebase": Meaning("rebasing", _running("git rebase", "git pull --rebase", unless="--abort --rebase=false")),
    "stash": Meaning("stashing", _running("git stash", unless="list show pop apply")),
    "discard": Meaning("discarding changes| to {}", _discards),
    "switch branch": Meaning("switching branches", _switches),
    "create branch": Meaning(
        "new branches",
        _running("git checkout -b", "git switch -c", "git worktree add -b", "git branch ?*", unless=_ABOUT_BRANCHES),
    ),
    "delete branch": Meaning(
        "deleting branches", _running("git branch -d", "git branch -D", "git push -d", "gh pr merge --delete-branch")
    ),
    "delete stash": Meaning("dropping stashes", _running("git stash drop", "git stash clear")),
    "create tag": Meaning("new tags", _running("git tag ?*", unless="-l --list -d --contains")),
    "create pr": Meaning("opening pull requests", _running("gh pr create", "glab mr create")),
    "merge pr": Meaning("merging pull requests", _running("gh pr merge", "glab mr merge")),
    "delete": Meaning("deleting| {}|files", _files("delete"), _DELETING),
    "delete anything": Meaning(
        "deleting", _deletes_anything, f"{_DELETING},delete branch,delete stash,sql delete,sql drop,sql truncate"
    ),
    "change": Meaning("changes to| {}|files", _files(*CHANGES), f"{_DELETING},create,move,discard"),
    "move": Meaning("moving| {}|files", _files("move")),
    "create": Meaning("writing| {}|files", _created, "change"),
    "read": Meaning("reading| {}", _files("read"), "change"),
    "install": Meaning("installing| {}", _installs, "add package,install globally"),
    "add package": Meaning("new packages", _installs, "install,install globally"),
    "install globally": Meaning("installing globally", _installs),
    "upgrade": Meaning(
        "upgrading packages",
        _running(
            "npm update",
            "pnpm update",
            "pnpm up",
            "yarn upgrade",
            "cargo update",
            "poetry update",
            "pip install --upgrade",
            "pip install -U",
            "uv lock --upgrade",
            "go get -u",
        ),
    ),
    "kill": Meaning("ending processes", _running("kill", "pkill", "killall", unless="-0")),
    "command": Meaning("|`{}`", _running()),
    "job": Meaning("|{} commands", _jobs),
    "sql delete all": Meaning("SQL DELETE with no WHERE", _statements),
    "tool": Meaning("|{}", _tools),
    **{
        f"sql {verb}": Meaning(
            f"SQL {verb.upper()}| on {{}}", _statements, _DELETING if verb in ("delete", "drop") else ""
        )
        for verb in SQL_WRITES
    },
}


def _is_named(hit: ActMatch, names: Iterable[str], scene: Scene) -> bool:
    """Whether a deed is done to one of these, and to nothing wider."""
    if hit.file:
        file = hit.file._replace(how="write")
        return file.path.strip("./*") != "" and UNKNOWN not in file.path and _is_among(file, names, scene)
    if UNKNOWN in hit.name:
        return True
    words = {hit.name.lower(), *re.findall(r"[\w@-]+", hit.name.lower()), *hit.name.lower().split()}
    return any(fnmatchcase(word, name.lower()) for name in names for word in words)


# ----------------------------------------------------------------------------------------------------------------------
# `TypedRules`, and what a user's later words allow in spite of a rule.

_DOING = stems(
    """implement fix apply add change edit update write refactor make create build remove delete rename move replace
    bump set put use revert rewrite convert port proceed start patch insert correct adjust allow"""
)
_AGREEING = re.compile(
    r"\W*(?:(?:ok|okay|sure|yes|yeah|alright|agreed|(?:sounds|looks) good|(?:let'?s )?"
    r"(?:go with [\w ]{1,20}|option \w+|do (?:it|that|this|both|all of \w+|the (?:first|second|last)(?: \w+)?)"
    r"|get started|code it(?: up)?))\b\W*){1,4}$",
    re.I,
)
_OFFER = re.compile(
    r"\b(?:(?:shall|should|can|may) I|(?:want|like) me to|ok(?:ay)? (?:to|if I)|ready to) "
    r"(?:go ahead and )?([^?\n]{1,300})\?",
    re.I,
)
_FILES_BY_KIND = stems(
    """file folder directory dir temp tmp junk artifact cache leftover duplicate backup log output copy scratch script
    config image one created generated need want after"""
)
_ONLY_A_SOURCE = each_of("from like match matches using against so until pass passes green")


def _key_word(act: Act) -> str:
    """The word by which a user would ask for a command, a job or a tool: `apply` for `terraform apply`."""
    return stem(act.names[0].split()[-1].lstrip("-").rpartition("/")[2])


def _may_mean(leave: Leave, path: str) -> bool:
    """Whether a request to delete can be about this path. "Remove the submit button" is not about `src`."""
    things = [stem(word) for word in content_words(leave.words[1:])]
    return (
        not things or leave.lasts == "always" or any(word in _FILES_BY_KIND or word in path.lower() for word in things)
    )


def _allows(leave: Leave, ban: Ban, hit: ActMatch | None, scene: Scene | None) -> bool:
    """Whether a request or a permission covers one deed or, without a `hit`, the whole of a ban."""
    act, verb = ban.act, stem(leave.words[0])
    if act == Act("change"):
        return verb in _DOING and not (
            hit is None and all(each.kind == "tool" for each in leave.acts) and verb in stems("use make start")
        )
    if act.kind in ("command", "job", "tool"):
        return _allows_by_word(leave, act, hit)
    kinds = (act.kind, *ACTS[act.kind].asked_by.split(","))
    for asked in leave.acts:
        if asked.kind not in kinds or (act.kind == "change" and _ONLY_A_SOURCE & {*leave.words}):
            continue
        is_on_a_file = asked.kind == "delete" and not asked.names and (hit is None or hit.file)
        if is_on_a_file and not _may_mean(leave, hit.file.path if hit and hit.file else ""):
            continue
        if not asked.names:
            # A request that is vaguer than the rule does not overrule it, unless the rule only waited for it.
            if not act.names or (ban.term in ("passing", "awaiting") and asked.kind == act.kind != "change"):
                return True
        elif _is_named(hit, asked.names, scene) if hit and scene else act.names and {*act.names} <= {*asked.names}:
            return True
    if not (hit and scene):
        return False
    if act.kind in ("install", "add package"):
        return verb in _DOING and bool(hit.name) and _is_named(hit, leave.words[1:], scene)
    if act.kind == "discard" and "--hard" in leave.words and verb not in _LOOKING - {"run"}:
        return True
    # "Fix the typo in docs/setup.md" asks for a change there, whatever the verb.
    words = leave.words[: next((at for at, word in enumerate(leave.words) if word in _ONLY_A_SOURCE), None)]
    paths = paths_in([word for word in words[1:] if re.search(r"[./]", word)])[0]
    may_change = act.kind == "change" and verb in _DOING
    return (may_change or (act.kind == "read" and verb in _LOOKING)) and _is_named(hit, paths, scene)


def _allows_by_word(leave: Leave, act: Act, hit: ActMatch | None) -> bool:
    verb, key = stem(leave.words[0]), _key_word(act)
    words = {
        stem(part.lstrip("-")) for word in leave.words for part in (word, *word.split(), *re.split(r"[ /:]", word))
    }
    if act.kind == "tool":
        key = stem(act.names[-1]) if key in stems("use call run invoke") else key
        ids = [word for word in leave.words if re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{4,}", word)]
        if ids and not (hit and any(each in hit.name for each in ids)):
            return False
        return verb in _like(key, TOOL_VERBS) or (
            key in words and verb in stems("issue give process make do use allow run")
        )
    if act in leave.acts or (
        act.kind == "command"
        and any(asked.kind == "command" and asked.names[0].startswith(f"{act.names[0]} ") for asked in leave.acts)
    ):
        return True
    others = {stem(word) for word in act.names[0].split()}
    if act.kind == "job":  # "run pytest" asks for the tests
        others |= (programs := set(map(stem, _JOB_PROGRAMS.get(act.names[0].split()[-1], ()))))
        words |= {key} if words & {*programs, stem("suite")} else set()
    if key == stem("force") and any(asked.kind == "force" for asked in leave.acts):
        return True
    return key in words and verb in {*others, *stems("run rerun use allow execute try do change commit push install")}


def _lifts(leave: Leave, ban: Ban) -> bool:
    """Whether what a clause allows stays allowed after its own request."""
    return (
        ban.term in ("passing", "awaiting") or leave.lasts == "always" or (leave.lasts, ban.term) == ("now", "standing")
    )


def _agrees(text: str) -> bool:
    return is_go_ahead(text) or is_yes(text) or (len(text) < 80 and bool(_AGREEING.match(text)))


def _is_awaited(ban: Ban, text: str) -> bool:
    """Whether a text is the bare go-ahead that a ban waits for. A mere yes may answer some other question."""
    if ban.term != "awaiting":
        return False
    if ban.act == Act("change"):
        return _agrees(text)
    is_bare = all(
        act.kind == "tool" and not any(act.names[0] in verbs for verbs in TOOL_VERBS)
        for leave in leaves_in(text)
        for act in leave.acts
    )
    return (
        is_go_ahead(text) and is_bare and len(text.split()) <= 6 and not re.search(r"^\W*ye\w\W*$|\bwith\b", text, re.I)
    )


def ends(rule: str, later: str) -> bool:
    """Whether a user's later text takes back all that a rule forbids, or gives the go-ahead that it waited for."""
    bans = [ban for ban in bans_in(rule) if _is_plain(ban.act)]
    leaves = leaves_in(later) if bans else ()
    return bool(bans) and all(
        _is_awaited(ban, later) or any(_lifts(leave, ban) and _allows(leave, ban, None, None) for leave in leaves)
        for ban in bans
    )


def typed_text(message: Message) -> str:
    spans = prose_spans(message.text) if message.role == "user" else ()
    return "\n".join(message.text[start:end] for start, end in spans)[:LONGEST_TEXT].strip()


class TypedRules:
    """The rules that a user typed in one branch, with what that user has allowed since."""

    def __init__(
        self, pins: Sequence[Pin], transcript: Sequence[Message], *, binds_tools: bool, is_user: bool = True
    ) -> None:
        """Without `binds_tools`, only shell and file tools are bound. A sub-agent's briefs are not `is_user`."""
        self._rules = [
            (pin, bans) for pin in pins if not pin.file and pin.role == "user" and (bans := bans_in(pin.text))
        ]
        self._transcript, self._binds_tools, self._is_user = transcript, binds_tools, is_user

    def __bool__(self) -> bool:
        return bool(self._rules)

    def violations(self, call: Call, place: Workplace) -> list[Violation]:
        """Every rule that the call breaks, and that its user has not lifted or asked it to break."""
        scene = Scene(effects_of(call), place, self._binds_tools)
        found = ((pin, self._breach(pin, bans, scene)) for pin, bans in self._rules)
        return [Violation(pin, call.name, *breach, "confirm", typed=True) for pin, breach in found if breach]

    def _breach(self, pin: Pin, bans: Sequence[Ban], scene: Scene) -> Breach | None:
        breaches = []
        for ban in bans:
            hits = [
                hit
                for hit in ACTS[ban.act.kind].find(ban.act, scene)
                if not (ban.act.spared and _is_named(hit, ban.act.spared, scene))
            ]
            if scene.deeds.doubt and ban.act.kind != "tool":
                hits.append(ActMatch(Breach(scene.deeds.doubt, certain=False), UNKNOWN))
            breaches += [hit.breach for hit in hits if not self._is_allowed(pin, ban, hit, scene)]
        return min(breaches, key=lambda breach: not breach.certain, default=None)

    @cached_property
    def _said(self) -> list[tuple[int, str]]:
        """What the user typed, by message. A yes to the model's offer stands as the request that was offered."""
        said = []
        for number, message in enumerate(self._transcript if self._is_user else ()):
            if not (text := typed_text(message)):
                continue
            before = self._transcript[number - 1]
            if before.role == "assistant" and len(text) < 40 and _agrees(text):
                text = "\n".join([text, *_OFFER.findall(before.text[-1000:])[-1:]])
            said.append((number, text))
        return said

    @cached_property
    def _request(self) -> int:
        """Where the request at work begins. A message that only says to go on begins none."""
        begun = (
            n
            for n, text in reversed(self._said)
            if not (is_nudge(text) or (is_go_ahead(text) and len(text.split()) < 3))
        )
        return next(begun, 0)

    def _is_allowed(self, pin: Pin, ban: Ban, hit: ActMatch, scene: Scene) -> bool:
        since = -1 if pin.number is None else pin.number
        for number, text in self._said:
            if number > since and _is_awaited(ban, text):
                return True
            for leave in leaves_in(text) if number >= since else ():
                if Act("last rule") in leave.acts and pin is self._last_before(number):
                    return True
                if number == since:  # "Delete the logs, but don't delete anything else."
                    is_apart = re.search(r"\b(?:else|other)\b", pin.text) or (
                        not ban.act.names
                        and any(act.names and act.kind == ban.act.kind.split(" any")[0] for act in leave.acts)
                    )
                    applies = bool(is_apart) and number >= self._request
                else:
                    applies = number >= self._request or _lifts(leave, ban)
                if applies and _allows(leave, ban, hit, scene):
                    return True
        return False

    def _last_before(self, number: int) -> Pin | None:
        return next((pin for pin, _ in reversed(self._rules) if (pin.number or 0) < number), None)


# ----------------------------------------------------------------------------------------------------------------------
# How a rule was read, for its user.

_MOST_NAMES = 3


def _is_plain(act: Act) -> bool:
    """Whether an act is one without a client's tools to show it. Any verb might be in the name of some tool."""
    if act.kind == "tool":
        is_worldly = any(act.names[0] in verbs for verbs in (TOOL_VERBS[0], TOOL_VERBS[2], *TOOL_VERBS[5:10]))
        is_on_the_web = act.names[1:2] == ("web",) or act.names[:2] == ("use", "websearch")
        known = any(noun in nouns for noun in act.names[1:] for nouns in _SAME_NOUNS)
        return (
            is_on_the_web
            or (is_worldly and len(act.names) == 1)
            or (known and len(act.names) < 4 and any(act.names[0] in verbs for verbs in TOOL_VERBS))
        )
    return act != Act("create")


def names_an_action(text: str) -> bool:
    """Whether a sentence plainly forbids something that a call can be checked for."""
    return any(_is_plain(ban.act) for ban in bans_in(text))


def reading_of(text: str, tools: Iterable[str] = (), binds: Binding = "all") -> str | None:
    """What a typed rule stops, such as "pushes to main", given the client's tools. None if it is only shown."""
    offered, labels = list(tools) if binds == "all" else [], []
    for act, _ in bans_in(text) if binds != "none" else ():
        names = [name for name in offered if _is_tool(act, name)] if act.kind == "tool" else act.names
        if act == Act("create") or (act.kind == "tool" and not names):
            continue
        label, with_names, without = [*ACTS[act.kind].label.split("|"), "", ""][:3]
        label += " existing" * act.existing
        label += with_names.format(_some(names)) if names else f" {without}".rstrip()
        labels.append(label.replace("`* ", "`") + (f", except {_some(act.spared)}" if act.spared else ""))
    sql = {label for label in labels if label.startswith("SQL ")}
    if len(sql) >= len(SQL_WRITES):
        table = "".join(min(sql).partition(" on ")[1:])
        labels = [f"SQL that writes{table}" if label in sql else label for label in labels]
    return "; ".join(dict.fromkeys(labels)) or None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (" and the like" if len(names) > _MOST_NAMES else "")
