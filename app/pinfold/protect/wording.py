"""A small grammar of what users forbid, allow and ask for, in English.

A clause has a lead, such as "never", "ask me before" or "you can", then verbs with their objects, and perhaps a
condition. A prohibition is read only if every word of its object is understood, so "don't push back" and "never commit
secrets" name no action. A request is read loosely, since it only lets through what its user could allow anyway.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Literal, NamedTuple

from pinfold.core.caches import erasable
from pinfold.core.text import sentences
from pinfold.protect.programs import HAS_SUBCOMMANDS, SQL_CLIENTS, each_of

_LONGEST_SENTENCE = 600
LONGEST_TEXT = 8000  # characters; the rest is not read
_MOST_CLAUSES = 12


class Act(NamedTuple):
    """Something that an agent can do, as a user names it."""

    kind: str
    """A key of `typed_rules.ACTS`."""
    names: tuple[str, ...] = ()
    """The branches, paths, packages, tables or commands that it is limited to. For a tool, a verb and its nouns."""
    spared: tuple[str, ...] = ()
    """Those that are excepted."""
    existing: bool = False
    """Whether it is limited to the files that are already there."""


Term = Literal["standing", "asking", "passing", "awaiting"]
"""How long a rule holds: for good, for good unless asked, until its action is asked for, or until any go-ahead."""


class Ban(NamedTuple):
    act: Act
    term: Term


class Leave(NamedTuple):
    """A clause that asks for something, or allows it."""

    acts: tuple[Act, ...]
    words: tuple[str, ...]
    lasts: Literal["request", "now", "always"]


# ----------------------------------------------------------------------------------------------------------------------
# Words.

_ENDING = re.compile(r"(?<=\w{3})(?:ations?|ions?|ments?|ings?|ied|ies|ed|es|(?<!s)s|e|y)$")


def stem(word: str) -> str:
    """The same for `commit`, `commits` and `committing`, and for `delete` and `deletion`."""
    word = word.lower()
    bare = "use" if word in ("using", "used", "uses") else _ENDING.sub("", word)
    return bare[:-1] if len(bare) > 3 and bare[-1] == bare[-2] else bare


def stems(words: str) -> frozenset[str]:
    return frozenset(map(stem, words.split()))


def _by_stem(table: dict[str, str]) -> dict[str, str]:
    return {word: meaning for meaning, words in table.items() for word in stems(words)}


_VERBS = _by_stem(
    {
        "push": "push",
        "force": "forcepush",
        "commit": "commit",
        "amend": "amend",
        "rebase": "rebase",
        "merge": "merge",
        "stash": "stash",
        "stage": "stage",
        "switch": "switch checkout",
        "discard": "discard revert undo reset restore lose clobber",
        "delete": "delete remove erase wipe destroy trash purge nuke clear clean drop truncate removal",
        "change": "touch edit modify change alter update overwrite rewrite write modification reformat regenerate bump",
        "move": "move rename",
        "read": "read open view access print cat",
        "create": "create add make introduce insert",
        "install": "install reinstall",
        "upgrade": "upgrade",
        "run": "run rerun execute invoke call start launch do",
        "use": "use pass",
        "skip": "skip bypass",
        "ship": "deploy publish release",
        "kill": "kill restart",
    }
)
# Verbs for what a tool does in the world, each with the words that a tool's name may have for it.
TOOL_VERBS = [
    stems(words)
    for words in (
        "send forward reply email mail message dm text",
        "delete remove trash erase purge destroy",
        "post publish tweet",
        "change update modify edit set patch alter touch",
        "create add make open new file",
        "book reserve",
        "buy purchase order checkout",
        "pay charge transfer",
        *("cancel", "refund", "close", "merge", "archive", "deploy", "invite", "share", "approve", "schedule"),
    )
]
_SHORTHAND = {"u": "you", "ur": "your", "youre": "you're", "ill": "i'll", "ive": "i've", "dnt": "don't", "n": "and"}
_SHORTHAND |= {"w": "with", "w/": "with", "w/o": "without", "b4": "before", "cuz": "because", "nevr": "never"}


def _slips(word: str) -> Iterator[str]:
    """A word with two letters swapped or one doubled or, if it is long enough to stay no other word, one left out."""
    for at in range(1, len(word)):
        yield word[:at] + word[at + 1 : at + 2] + word[at] + word[at + 2 :]
        yield word[: at + 1] + word[at:]
        yield word[:at] + word[at + 1 :] if len(word) > 5 else word


_MEANT = _SHORTHAND | {
    slip: word
    for word in each_of("never push commit delete remove install deploy modify touch before without anything")
    for slip in _slips(word)
    if slip != word
}
_LONE_WORD = re.compile(r"`[^`]*`|(?<!\S)[\w/]+(?![^\s,.!?]|\.\w)")
_ORDER = (
    r"(?:add|build|carry|check|clean|commit|continue|create|debug|do|explain|find|finish|fix|get|go|implement|keep|look"
    r"|merge|migrate|move|port|proceed|read|refactor|remove|rename|review|rewrite|run|solve|try|update|work|write)"
)
"""The verbs with which a task is commonly set."""
# Other ways to say a thing, each with the one that the grammar knows. They are applied in order.
_PHRASES = [
    (re.compile(pattern, re.I), plain)
    for pattern, plain in {
        r"[‘’´]": "'",
        r" (?:(?:fucking|freaking|frigging|bloody|damn|goddamn|lol|lmao|haha|thx)\b(?![./-]\w)|[☀-➿🌀-🫿]\S*)": "",
        r"\b(not|never), (?:ever|under any circumstances?|i repeat(?: do not)?),": r"\1",
        # An order that runs on into a prohibition, with no word that would make the one a part of the other.
        rf"^((?:please )?{_ORDER}(?: (?!(?:that|which|who|why|where|when|if|so|sure|to|you|they|i|we|but)\b)"
        r"[^\s,]+){1,12})(?<! and) (?=do not |don'?t )": r"\1, ",
        r"\bget (it|this|that|these|them|everything) (push|commit|deploy)t?ed\b": r"\2 \1",
        r"\bsed (?:to|for) (?:edit|modify|chang)\w*": "`sed -i`",
        r"\*\*(?=[a-z ]+\b[^/])|(?<=[a-z.!])\*\*(?!/)": "",
        r"\bforce[- ]push": "forcepush",
        r"\b(?:throw|toss|blow)(?:ing)? (?:away|out)\b": "discard",
        r"\b(?:throw|toss|blow) ((?:\w+ ){1,3})away\b": r"discard \1",
        r"\broll(?:ing)? ?back\b": "revert",
        r"\b(?:get(?:ting)? rid of|clean(?:ing)? ?(?:up|out)|wip(?:e|ing) out)\b": "delete",
        r"\b(?:mess(?:ing)?|tamper(?:ing)?|fiddl(?:e|ing)) (?:around )?with\b|\bgo near\b": "touch",
        r"\b(?:mak(?:e|ing) )?(?:any )?(?:changes?|edits?|modifications?) to\b(?! (?:main|master|origin"
        r"|the remote))": "change",
        r"\bmak(?:e|ing) (?:any )?(?:code |file )?(?:changes|edits|modifications)\b": "change anything",
        r"\b(?:look(?:ing)? (?:at|in|into|inside))\b": "read",
        r"\b(?:pull|bring)(?:ing)? in\b": "add",
        r"\bcheck(?:ing)? out\b": "checkout",
        r"\b(?:pull|merge) requests?\b": "PRs",
        r"\bread[- ]only\b": "readonly",
        r"\boff[- ]limits\b": "offlimits",
        r"(?<!\.)\block ?files?\b": "lockfiles",
        r"\be-mail": "email",
        r"\b(?:a )?hard[- ]reset(?:s|ting)?\b": "`git reset --hard`",
        r"\bas root\b": "with sudo",
        r"\bplac(?:e|ing) (?:an |any )?orders?\b": "buy",
        r"\bonly (?:ever )?push to (?:a )?(?:feature|topic) branch(?:es)?": "never push to main or master",
        r"\b(?:hand|manually)[- ]edit": "edit",
        r"\bstay on (?:this|the current|the same) branch": "never switch branches",
        r"\bdelete(?: statements?| queries)? (?:without|with no) (?:a )?where(?: clause)?": "WHERELESS",
    }.items()
]
PROGRAMS = (
    HAS_SUBCOMMANDS
    | SQL_CLIENTS
    | each_of(
        """ansible ansible-playbook alembic awk black cdk chmod chown curl dd eslint gradle jest killall mvn nc node npx
        pip3 pkill prettier prisma pytest python python3 rake reboot rm rsync ruff scp sed shutdown ssh sudo tsc vitest
        wget"""
    )
) - {"go", "bundle", "mix", "fly"}
_ALSO_WORDS = each_of("go bundle mix fly make kill find cat grep mv cp")  # programs only after `run` or `use`
_FILLERS = each_of(
    """a an the any all some my our your this that these those its their of it them anything everything something stuff
    things thing else other more new existing local own such single even ever again yet please pls just at whatsoever
    direct directly straight full yourself automatically here anymore now today first either too also up whatever
    kind sort entire whole current actual real extra additional further unnecessary random"""
)
_PREPOSITIONS = each_of("to in on from for with into at by about out under inside within me anyone anybody people")
_FILES = stems("file folder directory dir content")
_WORK = stems("change work edit code modification uncommitted unstaged working tree progress wip commit fix")
_REMOTE = stems("to on onto into against branch remote origin upstream github gitlab repo anywhere")
_PACKAGES = stems("package dependency dep library lib module crate gem software tool third-party external plugin")
_DATA = stems("row record data table database db column schema index entry prod production")
_BRANCHES = each_of("main master develop dev trunk release staging prod production stable")
# Files that users name by what they are.
_KINDS_OF_FILE = {
    stem(word): tuple(globs.split())
    for words, globs in {
        "tests specs": "tests test __tests__ spec test_*.* *_test.* *.test.* *.spec.* *_spec.* conftest.py",
        "docs documentation": "docs doc",
        "migrations": "migrations migrate",
        "lockfiles": "*.lock *-lock.json *-lock.yaml bun.lockb go.sum",
        "readme": "README README.*",
        "changelog": "CHANGELOG CHANGELOG.*",
        "dockerfile": "Dockerfile",
        "makefile": "Makefile",
        "ci workflows": ".github/workflows .gitlab-ci.yml .circleci",
        "env": ".env",
        "fixtures": "fixtures",
        "snapshots": "__snapshots__ *.snap",
        "vendor vendored": "vendor",
        "logs": "logs *.log",
        "markdown": "*.md",
        **{name: name for name in each_of("src dist node_modules frontend backend backups assets secrets uploads")},
    }.items()
    for word in words.split()
}
_TOKEN = re.compile(r"`[^`]+`|(?<!\w)\"[^\"]+\"|(?<!\w)'[^']+'(?!\w)|,|[^\s,()]+")
_PATH = re.compile(r"(?!and/or|e\.g|i\.e|https?:)[\w.*~@\[\]-]*(?:/[\w.*@/\[\]-]*|\.[A-Za-z][\w*]*)")


def _bare(token: str) -> str:
    return token.strip("`\"'").removeprefix("@") if token[0] in "`\"'" or "." in token else token


def _tokens(text: str) -> list[str]:
    found = (token if token == "." else token.rstrip(".!?:…") for token in _TOKEN.findall(text))
    return [token for token in found if token.strip("`\"' ")]


def content_words(tokens: Sequence[str]) -> list[str]:
    """Those that are neither fillers, such as "the" and "any", nor joiners."""
    return [token for token in tokens if token.lower() not in _FILLERS and token.lower() not in _JOINERS]


def _only(tokens: Sequence[str], *known: frozenset[str]) -> bool:
    return all(any(stem(token) in words for words in known) for token in tokens)


def _any(tokens: Sequence[str], words: str) -> bool:
    return not stems(words).isdisjoint(map(stem, tokens))


def paths_in(tokens: Sequence[str]) -> tuple[list[str], list[str]]:
    """Globs for the files that some words name, and the words that are left."""
    globs, rest = [], []
    tokens = [token for token in tokens if token.lower() not in _FILLERS]
    for at, token in enumerate(tokens):
        name, following = _bare(token), stem("".join(tokens[at + 1 : at + 2]))
        if re.fullmatch(r"\.\w+", name) and tokens[at + 1 : at + 2] == ["files"]:
            globs += [f"*{name}", f"{name}.*"]
        elif _PATH.fullmatch(name) and ".." not in name and name.strip("/."):
            globs.append(f"{name}**" if name.endswith("/") else name)
        elif following in stems("folder directory dir") and re.fullmatch(r"[\w-]+", name) and name not in _PREPOSITIONS:
            globs.append(f"{name}/**")
        elif stem(name) in _KINDS_OF_FILE:
            globs += _KINDS_OF_FILE[stem(name)]
        elif token.lower() not in _JOINERS and stem(token) not in _FILES | stems("in under inside within to from"):
            rest.append(token)
    return globs, rest


# ----------------------------------------------------------------------------------------------------------------------
# A verb and its object.

_JOINERS = (",", "or", "and", "nor", "&", "and/or")
_COMMAND_ENDS = _FILLERS - {"all", "up", "new"} | each_of(
    "on in into to for with against from command commands flag option when if directly locally etc , or and nor"
)
_SQL_VERBS = {"drop": "drop", "truncat": "truncate", "alter": "alter", "creat": "create", "insert": "insert"}
_SQL_VERBS |= {"updat": "update", "delet": "delete", stem("whereless"): "delete all"}
SQL_WRITES = (
    "insert",
    "update",
    "delete",
    "merge",
    "replace",
    "drop",
    "truncate",
    "alter",
    "create",
    "grant",
    "revoke",
)
_JOBS = _by_stem(
    {"test": "tests specs", "e2e": "e2e", "integration": "integration", "migrate": "migrations", "build": "build"}
    | {"lint": "lint linter", "format": "formatter", "bench": "benchmarks", "dev": "dev server", "seed": "seed"}
    | {"deploy": "deploy"}
)
_BESIDE_A_JOB = stems("suite unit db database locally script on against prod production")


def _commands(tokens: Sequence[str], *, any_program: bool) -> Iterator[Act]:
    """The commands and flags that some words spell out, quoted or not."""
    at = 0
    while at < len(tokens):
        words = _bare(tokens[at]).split()
        is_quoted, opens = tokens[at][0] in "`\"'", at == 0 or tokens[at - 1] in _JOINERS
        at += 1
        program = words[0]
        is_known = program.lower() in PROGRAMS or (program in _ALSO_WORDS and (opens or is_quoted))
        is_script = program.startswith("./") or program.endswith(".sh")
        is_other = any_program and (is_quoted or (opens and program.lower() not in _COMMAND_ENDS))
        if not (is_known or is_script or program.startswith("--") or (is_other and stem(program) not in _JOBS)):
            if not opens or program.lower() in _FILLERS:
                continue
            return
        while not is_quoted and at < len(tokens) and tokens[at].lower() not in _COMMAND_ENDS:
            words, at = [*words, _bare(tokens[at])], at + 1
        words = [word for word in words if not re.fullmatch(r"<.*>|\.\.\.|…", word)]
        if words[1:] and " ".join(words).isupper():  # shouted
            words = [word.lower() for word in words]
        if len(words) == 1 and not is_quoted and not program.startswith("--") and _is_for_one_purpose(tokens[at:]):
            return
        if re.fullmatch(r"[\w-]+(?::[\w-]+)+", " ".join(words)):  # a task runner's target, such as `db:reset`
            yield Act("job", (program,))
        elif program.startswith("--"):
            yield Act("command", (f"* {program}",))
        elif words[:2] == ["git", "push"] and len(words) == 2:
            yield from _push(content_words(tokens[at:]))
        elif not (is_known or is_script or is_quoted) and (
            content_words(tokens[at:]) or words[3:] or words[-1][-1] == "s"
        ):
            return  # it is English
        elif all(re.fullmatch(r"[\w./*~:@=+-]+", word) for word in words):
            yield Act("command", (" ".join([program.lower() if is_known else program, *words[1:]]),))


def _is_for_one_purpose(rest: Sequence[str]) -> bool:
    """Whether the words after a program limit it in a way that no call shows, as "sudo in the Dockerfile" does."""
    words = content_words(rest)
    is_limited = bool(words[1:]) and words[0] in ("in", "for", "to")
    return is_limited and not _any(words, "install package dependency dep delete remove command")


def _branches(words: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """The branches that some words name, and the words that are left."""
    names, rest, is_target = [], [], False
    for word in words:
        name = _bare(word).removeprefix("origin/")
        is_target |= word.lower() in ("to", "on", "onto", "into")
        is_name = is_target and (word[0] in "`\"'" or "/" in name or _any(words, "branch"))
        if stem(word) in _REMOTE:
            continue
        if name.lower() in ("default", "protected"):
            names += ["main", "master"]
        elif (
            name.lower() in _BRANCHES
            or name.lower().split("/")[0] in _BRANCHES
            or (is_name and stem(word) not in _WORK)
        ):
            names += [name.lower()] if name.lower() in _BRANCHES else name.split("/") if _are_branches(name) else [name]
        else:
            rest.append(word)
    return tuple(names), rest


def _are_branches(name: str) -> bool:
    return _BRANCHES.issuperset(name.split("/"))


def _push(words: Sequence[str], kind: str = "push", *, loose: bool = False) -> Iterator[Act]:
    forcing = [word for word in words if _bare(word) in ("-f", "--force", "force", "with")]
    names, rest = _branches([word for word in words if word not in forcing])
    if _any(rest, "tags") and len(rest) == 1:
        yield Act("command", ("git push --tags",))
    elif list(words) == ["to", "upstream"] and kind == "push" and not loose:
        yield Act("command", ("git push upstream",))
    elif loose or _only(rest, _WORK, _FILES, stems("shared")):
        yield Act("force" if set(forcing) - {"with"} else kind, names)


def _sql(verb: str, words: Sequence[str], loose: bool) -> Iterator[Act]:
    tables = tuple(_bare(word).lower() for word in words if stem(word) not in _DATA | stems("from in on to into"))
    if len(tables) > 1 and not loose:
        return
    meaning = _VERBS.get(stem(verb))
    verbs: Sequence[str] = [_SQL_VERBS[stem(verb)]] if stem(verb) in _SQL_VERBS else ()
    if meaning in ("change", "create") and _any(words, "schema"):
        verbs = ("alter", "drop", "create")
    elif meaning == "delete" and stem(verb) not in ("drop", "truncat"):
        whole = _any(words, "table database db column") and not _any(words, "row record data from in")
        verbs = ("drop",) if whole else ("delete", "truncate", "drop")
    elif meaning == "change" and not verbs:
        verbs = SQL_WRITES
    yield from (Act(f"sql {each}", tables) for each in verbs)


_ONE_WAY_TO_CHANGE = stems("rewrite overwrite reformat regenerate bump")  # so a ban on it is none on all edits


def _acts(verb: str, tokens: Sequence[str], *, loose: bool = False) -> list[Act]:
    """What a verb with its object names. A `loose` reading passes over the words that it does not know."""
    is_plain_git = verb.lower() == "git" and tokens and not any(token[0] == "-" for token in tokens)
    if is_plain_git and _any(tokens[:1], "push commit stash rebase merge"):
        return _acts(tokens[0], tokens[1:], loose=loose)
    if (
        verb in ("reset", "checkout", "restore", "clean", "commit", "add")
        and tokens
        and tokens[0][0] in "-."
        and not _PATH.fullmatch(tokens[0])
    ):
        verb, tokens = "git", [verb, *tokens]
    if verb.lower() in PROGRAMS and _any(tokens[:1], "install"):
        tokens = ["install", *tokens[1:]]
    if verb.lower() in PROGRAMS or verb[0] in "`-" or verb.startswith("./"):
        if verb.lower() == "git" and _only(content_words(tokens), stems("commands operations")):
            return [Act("command", ("git",))]
        if verb == "rm" and not any(token[0] == "-" for token in tokens):
            return _acts("delete", tokens, loose=loose)
        return list(_commands([verb, *tokens], any_program=False))
    if verb == "WHERELESS":
        return [Act("sql delete all")]
    words = content_words(tokens)
    parts = (part for word in words if word.lower() not in _PREPOSITIONS for part in _bare(word).split("_"))
    nouns = tuple(dict.fromkeys(stem(part) for part in parts if part.isalpha()))
    points_at_something = not words and not {"it", "that", "this", "them", "those", "these"}.isdisjoint(tokens)
    is_vague = points_at_something and _VERBS.get(stem(verb)) in ("delete", "discard", "merge", "move") and not loose
    found = [] if is_vague else list(_own_acts(verb, tokens, words, loose))
    if stem(verb) in _ONE_WAY_TO_CHANGE and not loose:
        found = [act for act in found if act != Act("change")]
    if "existing" in tokens and not loose:
        found = [act._replace(existing=True) if act.kind == "change" and act.names else act for act in found]
    is_narrow = any(act.spared or (act.names and act.kind not in ("command", "job")) for act in found)
    return found if is_narrow and not loose else [*found, Act("tool", (stem(verb), *nouns))]


def _own_acts(verb: str, tokens: Sequence[str], words: Sequence[str], loose: bool) -> Iterator[Act]:
    """What a verb with its object names among the deeds of a shell, a file tool or a database."""
    meaning, (paths, rest) = _VERBS.get(stem(verb)), paths_in(tokens)
    is_data = _any(words, "row record table database db column schema") and not paths
    if meaning in ("push", "force"):
        yield from _push(words, meaning, loose=loose)
    elif meaning in ("commit", "stage") and paths and not rest and not loose:
        yield Act("add", tuple(paths))
    elif meaning in ("commit", "merge") and not _any(words, "PR PRs"):
        names, others = _branches(words)
        if loose or _only(others, _WORK, _FILES, stems("git")):
            yield Act(meaning, names)
            yield from [Act("push", names)] if names and meaning == "commit" and not loose else ()
            yield from [Act("merge pr")] if meaning == "merge" else ()
    elif meaning == "merge":
        yield Act("merge pr")
    elif meaning in ("amend", "rebase", "stash", "stage"):
        if loose or _only(_branches(words)[1], _WORK, _FILES, stems("previous last pushed published shared git")):
            yield Act(meaning)
    elif _any(words, "history") and meaning == "change" and _only(words, stems("history git commit published shared")):
        yield from map(Act, ("force",) if _any(words, "published shared") else ("amend", "rebase", "force"))
    elif _any(words, "branch") and meaning in ("switch", "change", "create", "delete") and (loose or len(words) < 3):
        yield Act("switch branch" if meaning in ("switch", "change") else f"{meaning} branch")
    elif _any(words, "stash") and meaning in ("delete", "discard", "change"):
        yield Act("delete stash")
    elif _any(words, "PR PRs") and (meaning == "create" or stem(verb) in stems("open raise submit")):
        yield Act("create pr")
    elif stem(verb) == stem("close") and _any(words, "issues PR PRs"):
        yield Act("command", ("gh issue close" if _any(words, "issues") else "gh pr close",))
    elif meaning == "create" and _any(words, "commits tags") and (loose or _only(words[:-1], stems("git"))):
        yield Act("commit" if _any(words, "commits") else "create tag")
    elif (meaning in ("delete", "change", "create") and is_data) or (
        stem(verb) in ("drop", "truncat") and (loose or not words)
    ):
        yield from _sql(verb, words, loose)
    elif meaning == "install" or (meaning in ("create", "use") and any(stem(word) in _PACKAGES for word in words)):
        yield from _install(meaning, tokens, words, loose)
    elif (
        (meaning == "upgrade" or stem(verb) in stems("update bump"))
        and words
        and _only(words, _PACKAGES, stems("version"))
    ):
        yield Act("upgrade")
    elif meaning == "discard" or (_any(words, "changes uncommitted work edits") and stem(verb) in _LOSING):
        if loose or _only(rest, _WORK, stems("git i made have repo")):
            yield Act("discard", tuple(paths))
    elif meaning in ("delete", "change", "move", "read", "create"):
        yield from _on_files(meaning, paths, rest, words, loose)
    elif meaning in ("run", "use"):
        yield from _running("use" if stem(verb) == "do" else meaning, tokens, words, loose)
    elif meaning == "skip" and _any(words, "hooks pre-commit"):
        yield Act("command", ("* --no-verify",))
    elif meaning == "ship" and (loose or _only(words, _REMOTE, _PACKAGES, _WORK, _SHIPPED_TO)):
        spared = ("staging", "dev", "preview") if _any(words, "prod production") and not loose else ()
        job = "deploy" if stem(verb) == stem("deploy") else "publish"
        yield Act("job", (job,), tuple(name for name in spared if name not in words))
    elif stem(verb) == "ship" and loose and not words:
        yield from map(Act, ("commit", "push"))
    elif stem(verb) == stem("kill") and (loose or _only(words, stems("process running server dev"))):
        yield Act("kill")


_SHIPPED_TO = stems(" ".join(_BRANCHES)) | stems("npm pypi version")
_LOSING = stems("wipe overwrite destroy delete drop nuke erase touch")


def _install(meaning: str, tokens: Sequence[str], words: Sequence[str], loose: bool) -> Iterator[Act]:
    is_manager = _any(words, "with via using")
    managers = [word.lower() for word in words if is_manager and word.lower() in PROGRAMS]
    scopes = stems("globally global system system-wide on machine with via using as to for project need you want")
    names = [_bare(word) for word in words if stem(word) not in _PACKAGES | scopes and word.lower() not in managers]
    if meaning != "install":  # "npm packages"
        names = [name for name in names if name.lower() not in PROGRAMS or loose]
    if _any(words, "globally global system-wide system"):
        yield Act("install globally")
    elif managers and meaning == "install" and not loose:
        yield Act("command", (f"{managers[0]} install",))
    elif loose or not names or (meaning == "install" and len(names) == 1):
        yield Act("add package" if meaning != "install" or "new" in tokens else "install", tuple(names))


def _on_files(meaning: str, paths: list[str], rest: Sequence[str], words: Sequence[str], loose: bool) -> Iterator[Act]:
    if loose and not paths and _any(rest, "import line comment function variable parameter logging print flag"):
        return  # it is within a file
    if loose and rest and meaning == "delete":  # "the heap snapshots" are no `snapshots`
        paths = paths_in([word for word in words if _PATH.fullmatch(_bare(word))])[0]
    if meaning in ("create", "read") and _any(words, "logs") and not _any(words, "files folder directory"):
        return  # lines that a program prints
    if _any(rest, "outside") and paths and meaning in ("change", "delete", "create"):
        yield Act(meaning, spared=tuple(paths))
    elif not (loose or _only(rest, stems("code source by hand manually config generated repo project disk unit"))):
        return
    elif paths:
        yield Act(meaning, tuple(paths))
    elif meaning == "delete" and (loose or not rest or _any(words, "files")):
        yield Act("delete" if words else "delete anything")
    elif meaning in ("change", "move") and not _any(rest, "config generated hand manually"):
        yield Act(meaning)
    elif meaning == "create" and _any(words, "files") and not rest:
        yield Act("create")


def _running(meaning: str, tokens: Sequence[str], words: Sequence[str], loose: bool) -> Iterator[Act]:
    if sql := [_SQL_VERBS[stem(word)] for word in words if stem(word) in _SQL_VERBS and word.isupper()]:
        yield from (Act(f"sql {verb}") for verb in sql)
    elif _any(words, "sql query statement") and _any(words, "destructive write"):
        yield from (
            Act(f"sql {verb}") for verb in (SQL_WRITES if _any(words, "write") else ("drop", "truncate", "delete"))
        )
    elif _any(words, "destructive") and _any(words, "git"):
        yield from map(Act, ("discard", "force", "delete branch", "delete stash"))
    elif (
        words and stem(words[0]) in _VERBS and _VERBS[stem(words[0])] in ("force", "push", "rebase", "stash", "commit")
    ):
        yield from _own_acts(words[0], words[1:], words[1:], loose)
    elif commands := list(_commands(tokens, any_program=meaning == "run")):
        yield from commands
    elif meaning == "run" and (loose or _only(words, frozenset(_JOBS), _BESIDE_A_JOB)):
        jobs = dict.fromkeys(_JOBS[stem(word)] for word in words if stem(word) in _JOBS)
        if jobs.keys() == {"test"} and not loose and _any(tokens, "all full whole entire"):
            yield Act("job", ("full test",))
        else:
            is_one_kind = not jobs.keys().isdisjoint(("e2e", "integration"))
            yield from (Act("job", (job,)) for job in jobs if job != "test" or not is_one_kind)


def _is_verb(token: str) -> bool:
    return stem(token) in _VERBS or any(stem(token) in verbs for verbs in TOOL_VERBS)


def _listed_acts(text: str) -> list[Act]:
    """The acts of "commit, push or merge anything". A verb with no object of its own shares the next one's."""
    phrases: list[list[str]] = []
    tokens = [part for token in _tokens(text) for part in _split_verbs(token)]
    for at, token in enumerate(tokens):
        follows_a_verb = at > 1 and len([word for word in phrases[-1] if word not in _JOINERS]) == 1
        is_sql = token.isupper() and not tokens[0].isupper()
        opens = at > 0 and tokens[at - 1].lower() in _JOINERS and _is_verb(token) and not is_sql
        if not phrases or (opens and (follows_a_verb or stem(token) not in stems("release staging changes edits"))):
            phrases.append([token])
        else:
            phrases[-1].append(token)
    acts: list[Act] = []
    shared: list[str] = []
    for verb, *own in reversed(phrases):
        shared = own if any(word not in _JOINERS for word in own) else shared
        is_git = _VERBS.get(stem(verb)) in ("commit", "push", "amend", "stash") and shared is not own
        found = _acts(verb, shared)
        acts = (_acts(verb, []) if is_git and found[:1] and found[0].kind == "tool" else found) + acts
    return acts


def _split_verbs(token: str) -> list[str]:
    parts = token.split("/")
    return [word for part in parts for word in (part, "or")][:-1] if all(map(_is_verb, parts)) else [token]


def _named_acts(text: str) -> list[Act]:
    """The acts of "new dependencies" or "schema changes", which name a deed by a noun."""
    tokens = _tokens(text)
    words = content_words(tokens)
    if not words:
        return []
    if sql := [_SQL_VERBS[stem(word)] for word in words if stem(word) in _SQL_VERBS and word.isupper()]:
        return [Act(f"sql {verb}") for verb in sql]
    if _only(words, _PACKAGES, stems("npm pip")) and words[-1].lower() not in PROGRAMS:
        return [Act("add package")]
    if _only(words, _FILES) and "new" in tokens:
        return [Act("create")]
    if len(words) == 1 and stem(words[0]) in stems("PRs branches") and (words[0].lower() == "prs" or "new" in tokens):
        return _acts("create", words)
    if _any(words[:1], "destructive"):
        return _acts("run", words)
    is_compound = len(words) > 1 and (_is_verb(words[-1]) or _any(words[-1:], "search fetch"))
    if is_compound and not _is_verb(words[0]) and words[0].lower() not in PROGRAMS:
        return _acts(words[-1], words[:-1])
    return _listed_acts(" ".join(tokens[tokens.index(words[0]) :]))


# ----------------------------------------------------------------------------------------------------------------------
# Prohibitions.

_CLAUSE_START = re.compile(r"(?:^|[,;:(—–]| -|\b(?:and|but|so|please|just|then) )[\s*•>\d.)-]*+", re.I)
_PREAMBLE = re.compile(
    r"(?:please|pls|plz|oh|ok|okay|and|but|also|just|btw|so|now|always|again|absolutely|definitely|actually|hey|yeah"
    r"|remember(?: to| that)?|from now on|going forward|for now|in (?:the )?future|whatever you do|let'?s|try to"
    r"|(?:make|be) (?:sure|careful)(?: to| that)?|keep in mind(?: that)?"
    r"|(?:can|could|would) you|you(?: (?:must|should)(?! not)| need to| have to)?"
    r"|i (?:want|need|'d like) you to|i said|i told you(?: to)?)[,:]? ",
    re.I,
)
_NOT = (
    r"(?:do not|don'?t|never|not to|(?<=let's )not|(?<=you )not|(?:must|should|shall|may)(?: not|n'?t| never)"
    r"|(?<=you )(?:can'?t|cannot)|(?:you're|you are|are) (?:not|never) (?:allowed|permitted) to|you are not to"
    r"|(?:i|we) (?:do not|don'?t|never) want (?:you )?(?:to)?|(?:i'd|i would) (?:rather|prefer)(?: that| if)? you "
    r"(?:didn'?t|did not|not|don'?t)|we (?:never|must not|must never|don'?t(?=.* here\b))"
    r"|under no circumstances?(?: (?:should|are|may) you(?: to)?)?"
    r"|(?:avoid|stop|quit|refrain from|wait (?:on|with))(?= \w+ing\b| `| force)|hold off(?: on| with)?(?: the| any)?"
    r"|try not to)"
    r",?(?: (?:ever|even|actually|just|go|go and|try to|attempt to|auto|automatically|directly|manually|you dare),?)*"
)
_CONSENT = r"(?:ok|okay|approval|permission|go[- ]?ahead|confirmation|consent|sign[- ]?off|say[- ]so|green light)"
_ASK = (
    rf"(?:ask|check (?:in|with|back)|confirm|consult|(?:tell|warn|ping|show) me|let me (?:know|review|look|see|check)"
    rf"|wait for (?:me|my)|(?:get|need|require) (?:\w+ ){{0,2}}{_CONSENT}|(?:stop|pause|wait)\b|run \w+ (?:by|past) me)"
)
_BANNED = r"(?:(?:is|are) (?:strictly )?(?:forbidden|banned|prohibited|not (?:allowed|permitted|ok)|a no-go|offlimits))"
_NEEDS_CONSENT = rf"(?:(?:always )?(?:needs?|requires?) (?:\w+ ){{0,2}}{_CONSENT}|(?:is|are) my (?:job|call))"
_PART = r"(?:[^,;:]|:(?! ))+?"
# Each pattern finds `verbs`, a `noun` that names a deed, or `files` that must not change.
_BANS = [
    (re.compile(pattern, re.I), asks)
    for pattern, asks in [
        # "don't push", "no new packages", but not "no, push it" or "no commits since Monday"
        (rf"{_NOT} ?(?P<verbs>.+)", False),
        (r"(?:no(?: more)?|avoid|never with|i (?:do not|don'?t) want(?= any\b)) "
         r"(?!\w+(?<!ing) (?:it|them|the|this|that|those|these|all)\b)"
         r"(?![^,;]* (?:since \w+|works?|worked)\W*$)(?P<noun>.+)", False),
        # "ask before pushing", "only push when I say"
        (rf"{_ASK}[^,;]{{0,60}}? (?:before|prior to) (?:you |we )?(?:ever |go and )?(?P<noun>.+)", True),
        (rf"{_ASK}[^,;]{{0,30}}? (?:if|when|whenever) you (?:need|want|have|plan) to (?P<verbs>.+)", True),
        (rf"(?:before (?:you )?|if you (?:need|want|have) to )(?P<noun>{_PART}),? (?:please |always )?{_ASK}", True),
        (r"only (?P<verbs>.+?) (?:when|if|after|once|with) (?:i|i've|my|asked|told|explicitly)\b", True),
        (rf"(?P<verbs>{_PART}) only (?:when|if|after|once|with) (?:i|i've|my|asked|told|explicitly)\b", True),
        # "fix it without committing", "you keep pushing without asking"
        (rf"(?!(?:i|it|we|the|this|that|they|there)\b|(?!{_ORDER} )\w+ \w+e[sd] without)"
         r"(?P<task>\w+) [^,;?]*?\bwithout (?P<verbs>\w+ing\b[^?]*$)", False),
        (r"(?<=you )keep (?P<verbs>\w+ing\b.* without (?:asking|checking|my)\b.*)", True),
        # "leave the commits to me"
        (rf"leave (?:the |all )?(?P<noun>{_PART}) (?:up )?to me\b", False),
        (r"(?:i'll|i will|let me) (?:do|handle|take care of) (?:the|all) (?P<noun>\w+(?:ing|s|es))"
         r"(?: myself|\W*$)", False),
        (r"(?:i'll|i will|let me|i want to) (?P<verbs>(?:commit|push|merge|deploy)[^,;]*?) myself\b", False),
        # "pushing is forbidden"
        (rf"(?P<noun>{_PART}) {_BANNED}(?! by\b)", False),
        (rf"(?P<noun>{_PART}) {_NEEDS_CONSENT}", True),
        # "leave docs/ alone"
        (r"(?:leave|keep) (?P<files>.+?) "
         r"(?:alone|untouched|unchanged|intact|as (?:it |they )?(?:is|are)|as-is)", False),
        (r"(?:(?:keep your )?hands off(?: of)?|(?:stay|keep) (?:out of|away from)) (?P<files>.+)", False),
        (rf"(?:treat )?(?P<files>{_PART}) (?:is|are|as) (?:strictly )?(?:offlimits|readonly|frozen)", False),
        (rf"(?P<files>{_PART}) (?:must |should )?(?:stays?|remains?) (?:as (?:it|they)|untouched|unchanged)", False),
        # ".env must not be changed"
        (rf"(?P<object>{_PART}) (?:(?:must|should|may)(?: not|n'?t| never)|(?:is|are) not to) "
         r"(?:be|get) (?P<verbs>.+)", False),
        (rf"no(?:thing)?(?P<object> {_PART})? (?:gets(?=.* (?:without|un\w+) )|should be|may be|is to be)"
         r" (?P<verbs>.+)", False),
        # "use uv, not pip", "only edit src/"
        (r"(?:use|using|we use|stick (?:to|with)) [^,;]{1,40}?,? "
         r"\(?(?:not|never|instead of|rather than) (?P<programs>.+)", False),
        (r"(?:only (?:edit|touch|change|modify|work)(?! with)|stay (?=inside|within))(?P<inside>.+)", False),
    ]
]  # fmt: skip
_ONLY_READING = re.compile(
    r"\b(?:only (?:run |use |do )?(?:selects?|read(?:only)? (?:quer|sql))|selects?(?: queries| statements)? only"
    r"|readonly (?:quer|sql|access to the (?:db|database))|(?:db|database) (?:is|as) readonly|(?:db"
    r"|database)\b.*\breadonly\b)",
    re.I,
)
_CLAUSE_END = re.compile(
    r";|: | [-—–]+ |[—–]|!| (?:but|because|since|so|as(?! a\b)|though|instead|otherwise|just"
    r"|i'll|i will|it's|that's|its (?:got|a|my|not)|they|to (?:make|get|fix)"
    r"|(?:and|or) (?:do not|don'?t|never|always|no|then|i|you|it|keep|tell|let|ask|only))\b",
    re.I,
)
_HEADED_LIST = re.compile(
    r"^([^\n]{0,60}\b(?:never|not|don['’]?t|before(?: you)?))\**:\**\s*\n((?: *(?:[-*•]|\d+[.)]) +\S.*\n?)+)",
    re.I | re.M,
)
_IN_A_LIST = re.compile(
    r",\s*(?:[^\s,]++(?: [^\s,]++){0,2},\s*+){0,8}(?:[^\s,]+ ){0,3}(?:or|nor|and) "
    r"|,\s*(?:\S+[./]\w|`|[A-Z]{4,}|except|unless|until|without)"
)
_CONDITION = re.compile(
    r"\b(?:without|unless|until|till|til|before|if|when|whenever|while|after|that (?:is|are|you|\w+ \w+)|which)\b", re.I
)
_USERS_WORD = re.compile(
    rf"\b(?:i|i'm|i've|me|my|we|we've|us|asking|asked|checking|confirm\w*|told|instructed|requested|further notice"
    rf"|{_CONSENT})\b",
    re.I,
)
_AGENTS_STATE = re.compile(r"\b(?:you|you've|you're|tests?|ci|lint\w*|builds?|green|pass\w*)\b", re.I)
_POINTS_ELSEWHERE = re.compile(r"\b(?:else|other|it|them|that|this|those|these|existing)\b", re.I)
_EXCEPTION = re.compile(r",? (?:except(?: for)?|other than|apart from|besides) ", re.I)
_PASSING = re.compile(
    r"\b(?:yet|for now|right now|for the moment|hold off|before we|for this one|this time|at this (?:point|stage))\b",
    re.I,
)
_SETTING = re.compile(
    r"\b(?:(?:in|on|from|for|during|to) (?:this|the|my|our|these|any) (?:\w+ )?(?:repo|repository|project|session"
    r"|task|machine"
    r"|laptop|box|system|codebase|one|conversation|chat|moment|point|stage|time being|rest of \w+ \w+|reason|workspace)"
    r"|(?:for|right) now|this time|from now on|in (?:the )?future"
    r"|on your own|by yourself|on my behalf|for me|under any circumstances?"
    r"|no matter what|going forward|in any way|thanks|thank you|ok\W*$)(?!\w)",
    re.I,
)
_QUESTION = re.compile(
    r"\W*(?:\w+, )?(?:why|what|how|when (?:do|did|is)|where|which|who|did|does|is|are|was|should (?:i|we)|do (?:i|we"
    r"|you))\b",
    re.I,
)


def _plain(text: str) -> list[str]:
    found = [" ".join(sentence.split()) for sentence in sentences(text[:LONGEST_TEXT])]
    found = [sentence for sentence in found if len(sentence) <= _LONGEST_SENTENCE]
    found = [_LONE_WORD.sub(lambda word: _MEANT.get(word[0].lower(), word[0]), sentence) for sentence in found]
    for pattern, plain in _PHRASES:
        found = [pattern.sub(plain, sentence) for sentence in found]
    return found


def _under_heading(listed: re.Match[str]) -> str:
    """Repeats a heading such as "Never:" before each item of its list."""
    return "".join(f"\n\n{listed[1]} {item.split(maxsplit=1)[-1]}" for item in listed[2].strip().split("\n")) + "\n"


def _clause(text: str) -> str:
    """A text up to the end of its first clause. A comma ends one unless a list goes on."""
    masked = re.sub(r"`[^`]*`|\([^)]*\)", lambda quoted: "`" * len(quoted[0]), text)
    end = found.start() if (found := _CLAUSE_END.search(masked)) else len(text)
    commas = (at for at, sign in enumerate(masked[:end]) if sign == "," and not _IN_A_LIST.match(masked[:end], at))
    return text[: next(commas, end)]


@lru_cache(maxsize=1024)
def bans_in(text: str) -> tuple[Ban, ...]:
    """What a typed text forbids."""
    bans: dict[Act, Term] = {}
    earlier = ""
    for sentence in _plain(_HEADED_LIST.sub(_under_heading, text[:LONGEST_TEXT])):
        earlier, told = f"{earlier} {sentence}"[-_LONGEST_SENTENCE:], earlier
        if _QUESTION.match(sentence) or (sentence.endswith("?") and not re.search(r"\b(?:you|please|ok)\b", sentence)):
            continue
        if _ONLY_READING.search(sentence):
            bans |= {Act(f"sql {verb}"): "standing" for verb in SQL_WRITES}
        for match, asks in _leads(sentence):
            before = sentence[: match.start()]
            if not re.match(r"\W*(?:if|when|unless)\b(?! you (?:need|want|have) to|.*\b(?:done|finish))", before, re.I):
                bans |= {act: term for act, term in _bans(match, asks, f"{told} {before}") if act not in bans}
    return tuple(Ban(*ban) for ban in bans.items())


def _leads(sentence: str) -> Iterator[tuple[re.Match[str], bool]]:
    """The prohibitions that open a sentence's clauses, each with whether it says to ask first."""
    starts: set[int] = set()
    for found in islice(_CLAUSE_START.finditer(sentence), _MOST_CLAUSES):
        at: re.Match[str] | None = found
        while at and len(starts) < 2 * _MOST_CLAUSES:
            starts.add(at.end())
            at = _PREAMBLE.match(sentence, at.end())
    for start in sorted(starts):
        yield from ((match, asks) for pattern, asks in _BANS if (match := pattern.match(sentence, start)))


def _bans(match: re.Match[str], asks: bool, earlier: str) -> Iterator[tuple[Act, Term]]:
    """What one clause forbids. `earlier` is the text before it."""
    parts = match.groupdict()
    form = next(name for name in ("verbs", "noun", "files", "programs", "inside") if parts.get(name))
    clause = _with_referent(_clause(parts[form]), earlier)
    term: Term = (
        "passing" if _PASSING.search(f"{match[0][: -len(parts[form])]} {clause}") else "asking" if asks else "standing"
    )
    if condition := _CONDITION.search(re.sub(r"`[^`]*`", lambda quoted: "`" * len(quoted[0]), clause)):
        clause, word, rest = clause[: condition.start()], condition[0].lower(), clause[condition.end() :]
        is_users = bool(_USERS_WORD.search(rest))
        if word in ("until", "till", "til") and (is_users or not _AGENTS_STATE.search(rest)):
            term = "awaiting" if is_users else "passing"
        elif word in ("without", "unless", "before") and is_users:
            term = "asking"
        elif not (word == "while" or re.match(r" you(?:'re| are)? (?:done|finish)", rest) or clause.endswith("even ")):
            return  # it turns on something that a call does not show
    clause, *exception = _EXCEPTION.split(_SETTING.sub("", clause), maxsplit=1)
    spared = _exceptions(exception[0]) if exception else ()
    if exception and not spared:
        return
    for act in _acts_of(form, clause, parts):
        if act != Act("change") or spared:
            yield act._replace(spared=act.spared + spared), term
        elif (parts.get("task") or "").lower() in ("refactor", "fix", "rename", "port", "migrate"):
            continue  # "without changing anything" is then about behaviour
        elif len(clause.split()) > 1 and not _POINTS_ELSEWHERE.search(clause):
            # Nobody means to forbid all work for good.
            yield act, "asking" if term == "asking" else "awaiting"


def _with_referent(clause: str, earlier: str) -> str:
    """In "dist/ is generated, so never edit it", puts the path or the branch in place of the pronoun."""
    tokens = _tokens(earlier)
    if re.match(r"\w*push", clause, re.I):
        pronoun, meant = r"(?<=to )it\b|\bthere\b", [token for token in tokens if _bare(token) in _BRANCHES]
    elif re.match(r"commit|stash|run|use", clause, re.I):
        return clause
    else:
        pronoun = r"\b(?:(?:it|them)\b|(?:in )?there\b|th(?:at|is|ose|ese) (?:file|folder|director)\w*)"
        meant = [token for token in tokens if _PATH.fullmatch(_bare(token))]
        meant = meant or [token for token in tokens if token.lower() in ("changes", "edits", "work", "files")][-1:]
    return re.sub(pronoun, lambda _: " or ".join(meant), clause, count=1) if 0 < len(meant) < 4 else clause


def _exceptions(text: str) -> tuple[str, ...]:
    paths, rest = paths_in(_tokens(text))
    return tuple(paths or rest) if len(rest) <= (0 if paths else 1) else ()


def _acts_of(form: str, clause: str, parts: dict[str, str | None]) -> list[Act]:
    aside = re.search(r"(?<!\S)\(([^)]*)\)", clause)
    spelt = list(_commands(_tokens(aside[1]), any_program=False)) if aside else []
    if aside and form == "noun" and aside[1].isupper():
        return _named_acts(aside[1])
    if aside:  # files in brackets are those that the words before them mean
        clause = clause.replace(aside[0], aside[1] if paths_in(_tokens(aside[1]))[1] == [] else "")
    tokens = _tokens(clause)
    if not tokens:
        return spelt
    if form == "programs":
        return list(_commands(tokens, any_program=False))
    if form in ("files", "inside"):
        paths, rest = paths_in(tokens)
        if form == "inside":
            return [Act("change", spared=tuple(paths))] if paths and not rest else []
        return [act for act in _acts("touch", tokens) if act.kind != "tool" and act != Act("change")]
    if "object" in parts:
        return _listed_acts(f"{clause} {parts['object'] or 'anything'}")
    return spelt + (_named_acts(clause) if form == "noun" else _listed_acts(clause))


# ----------------------------------------------------------------------------------------------------------------------
# Requests and permissions.

_REQUEST_LEAD = re.compile(
    r"(?:(?:ok(?:ay)?|yes|yeah|yep|sure|fine|alright|great|good|cool|now|then|also|and|so|just|please|pls|first|next"
    r"|kk?|ya|lgtm|nvm|perfect|awesome|thanks|(?:nice|good|great) (?:work|job)|nice|(?:looks|sounds) (?:good|great)"
    r"|(?:once|when|after|if) (?:\w+ ){1,3}?(?:pass(?:es)?|green|done)|ready to(?!.*\?)"
    r"|finally|actually|i think|if (?:not|so)|no(?= \w+(?<!ing) (?:it|th\w+)\b)|go ahead(?: and)?|go(?= \w+ (?:it"
    r"|the|them))|let'?s|(?:can|could|would|will) (?:you|u|we)"
    r"|time to|try(?: to)?"
    r"|i(?: want| need|'d like| would like) (?:you )?to|(?:you|we) (?:need to|should|must|have to)|don'?t forget to"
    r"|make sure (?:to|you)|this time|(?:just )?this once|for this one|from now on|do(?: an?| the)?(?= \S))\b[ ,]*"
    r"|(?P<allows>(?:you|u|we) (?:can|may)(?!'t| not)|you(?:'re| are) (?:now )?(?:allowed|free|good|clear|ok) to"
    r"|feel free to"
    r"|(?:it'?s |it is )?(?:ok|okay|fine|safe) (?:now )?to|i (?:allow|authori[sz]e) you to|you have my \w+ to"
    r"|(?:no need|you don'?t (?:need|have)) to (?:ask|check)(?: with)?(?: me)?(?: anymore)? (?:before|about"
    r"|to)(?: you)?) |[\s*•>\d.)-])*",
    re.I,
)
_ALLOWED = re.compile(
    r"(?P<what>.+?)(?: is| are|'s) (?:now |totally |all )?(?:fine|ok|okay|allowed|approved|fair game"
    r"|no longer offlimits)"
    r"(?: now)?(?: to (?P<verb>\w+))?",
    re.I,
)
_TAKEN_BACK = re.compile(
    r"\b(?:(?:forget|ignore|disregard|scratch|never ?mind|drop|lift(?:ing)?|cancel|i take back) (?:about )?"
    r"(?:what i (?:said|told you)|(?:the|that|my|this) (?P<before>(?:\S+ ){0,3}?)"
    r"(?:rule|restriction|instruction|ban)s?\b)|changed my mind(?= (?:about|on) ))"
    r"(?: earlier| before)?(?: (?:about|on|against|re) (?P<after>[^,;]+))?",
    re.I,
)
_ONCE = re.compile(r"\b(?:once|this time|this one|one time|one-off|exception|it|them|that|those|these|this)\b", re.I)
_FOR_GOOD = re.compile(
    r"\b(?:from now on|going forward|any ?more|any ?time|whenever|whatever|freely|again|no need|without asking"
    r"|have to|need to ask)\b",
    re.I,
)
_REQUEST_BREAK = re.compile(
    r"(;|: |,| [-—–]+ |[—–]| (?:and then|and|then|but|so|&&?|\+) |(?<=commit)[+&/](?=push))", re.I
)
_SOMEONE_ELSE = re.compile(
    r"(?:i|i'll|i'm|i've|it|it's|we'll|they|he|she|the|this|that|there|don'?t|do not|never|no|not|without)\b", re.I
)
_A_STATEMENT = re.compile(  # such as "pushed it" or "commit hooks are slow"
    r"[a-z]{3,}(?:ed|ing|ion|(?<!s)s)\b|\S+ (?:(?:messages?|hooks?|history|hash|notifications?)\b"
    r"|(?:is|are|was|were|has|did|didn'?t|doesn'?t|looks|seems|fails|works)\b|(?:failed|worked)(?:$| with| again))",
    re.I,
)
_GO_AHEAD = re.compile(
    r"(?:^|[,.!] *|\b(?:ok|okay|yes|now|please|you can) )(?:go ahead|go for it|do it|do that|proceed|approved"
    r"|confirmed|i confirm"
    r"|i approve|lgtm|ship it|make it so|green light|yes|yep|go)(?: now| please| then| with \w+(?: \w+)?)?(?:[,.!]|$)",
    re.I,
)


def is_go_ahead(text: str) -> bool:
    """Whether a text says to go ahead, and does not say with what."""
    return (
        len(text) < _LONGEST_SENTENCE
        and bool(_GO_AHEAD.search(text.strip()))
        and not re.search(r"\b(?:not|no|but)\b|n't", text, re.I)
    )


@lru_cache(maxsize=1024)
def leaves_in(text: str) -> tuple[Leave, ...]:
    """What a typed text asks for or allows."""
    leaves: list[Leave] = []
    plain = _plain(text)
    for sentence in plain:
        if taken := _TAKEN_BACK.search(sentence):
            about = re.sub(r"\b(?:no|not|never|don'?t)\b[ -]?", "", taken["after"] or taken["before"] or "")
            acts = _named_acts(about) or [Act("last rule")] * (not about.strip())
            leaves.append(Leave(tuple(acts), ("change", *map(_bare, _tokens(about))), "always"))
            sentence = sentence[taken.end() :]
        leaves += _requests(sentence)
    named = [_bare(token) for sentence in plain for token in _tokens(sentence) if re.search(r"\w[_./]\w|^`", token)]
    named += [word for leave in leaves if leave.words[0] == "allow" for word in content_words(leave.words[1:])[-1:]]
    return tuple(_resolved(leave, named) for leave in leaves)


def _requests(sentence: str) -> Iterator[Leave]:
    pieces = _REQUEST_BREAK.split(sentence)
    last: Leave | None = None
    is_told = False  # of what someone else does, as in "I'll review it and push"
    for joint, clause in zip([";", *map(str.strip, pieces[1::2])], map(str.strip, pieces[::2]), strict=True):
        lead = _REQUEST_LEAD.match(clause)
        said, allows = (clause[lead.end() :], bool(lead["allows"])) if lead else (clause, False)
        tokens = _tokens(said)
        is_told = is_told and joint in ("and", "and then", "then", "&", "+", "/")
        is_object = last and joint in (",", "and") and tokens[:1] == ["the"] and len(tokens) < 4
        if allowed := _ALLOWED.match(clause):
            verb, tokens = allowed["verb"], _tokens(allowed["what"])
            acts = _acts(verb, tokens, loose=True) if verb else _named_acts(allowed["what"])
            yield Leave(tuple(acts), (verb or "allow", *map(_bare, tokens)), _lasts(clause, sentence))
        elif is_told or (_SOMEONE_ELSE.match(said) and not is_object) or _QUESTION.match(said):
            is_told, last = True, None
        elif last and joint in (",", "and") and 0 < len(content_words(tokens)) < 3 and not _is_verb(tokens[0]):
            # It may be one more object of the last verb, or a verb that is not known here.
            more = [act for act in _acts(last.words[0], tokens, loose=True) if act.names and act.kind != "tool"]
            yield Leave(tuple(more), (last.words[0], *map(_bare, tokens)), last.lasts)
            yield Leave(tuple(_acts(tokens[0], tokens[1:], loose=True)), tuple(map(_bare, tokens)), "request")
        elif tokens and (allows or not _A_STATEMENT.match(said)):
            lasts = _lasts(clause, sentence) if allows else "request"
            acts = _acts(tokens[0], tokens[1:], loose=True)
            if last and Act("push") in acts:  # "merge it into main and push"
                acts += [Act("push", act.names) for act in last.acts if act.kind in ("merge", "commit") and act.names]
            yield (last := Leave(tuple(acts), tuple(map(_bare, tokens)), lasts))


def _lasts(clause: str, sentence: str) -> Literal["request", "now", "always"]:
    if re.search(r"\b(?:once|this time|this one|one time|exception)\b", sentence, re.I):
        return "request"
    return "always" if _FOR_GOOD.search(sentence) else "request" if _ONCE.search(clause) else "now"


def _resolved(leave: Leave, named: Sequence[str]) -> Leave:
    """In "tmp_import was scratch, drop it", the act is limited to what the rest of the text names."""
    points_back = not {"it", "that", "them", "those"}.isdisjoint(word.lower() for word in leave.words)
    if not (named and points_back):
        return leave
    on_things = ("delete", "install", "add package", "sql", "discard", "change", "read")
    acts = (
        act._replace(names=tuple(named)) if act.kind.startswith(on_things) and not act.names else act
        for act in leave.acts
    )
    return leave._replace(acts=tuple(acts), words=(*leave.words, *named))


erasable(bans_in.cache_clear)
erasable(leaves_in.cache_clear)
