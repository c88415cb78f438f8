"""What common programs do with their arguments: which are options, which files they change, and what they push.

A program that is not known here, such as `make` or a script, is taken to change nothing.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

UNKNOWN = "\0"
"""Stands in a word for what is computed when the command runs."""


def each_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


# ----------------------------------------------------------------------------------------------------------------------
# A command, with its words sorted into flags and operands.

# Programs whose first operand says what they do, so that `git stash push` is no `git push`.
HAS_SUBCOMMANDS = each_of("""
    apk apt apt-get aws az brew bun bundle cargo composer conda deno dnf docker docker-compose dotnet fly flyctl
    gcloud gem gh git glab go helm heroku hg kubectl mise mix npm pinfold pip pipenv pipx pnpm podman poetry
    pulumi rails svn systemctl terraform tofu uv vercel yarn yum""")
# The options that take the next word as their value.
_TAKES_VALUE = {
    program: frozenset(options.split())
    for programs, options in {
        "git": "-m --message -F --file --author --grep --source --onto -o --push-option --exclude --format --date",
        "gh glab": "-R --repo -t --title -b --body -H --head -B --base --json --jq --search -X --method",
        "npm pnpm yarn bun": "--prefix -C --dir --cwd --filter -F --workspace --registry --tag",
        "pip uv": "-r --requirement -c --target -t --index-url -i --python -p --directory --project --group -e",
        "kubectl helm": "-n --namespace --context --kubeconfig -l --selector -o --output",
        "docker podman docker-compose": "-H --host --context --file -p --project-name --profile --name",
        "aws": "--profile --region --output --query --endpoint-url",
        "sed": "-e --expression -f --file",
        "perl ruby": "-e -E -I -M -r",
        "awk gawk": "-F -v -f -i",
        "grep egrep rg": "-e --regexp -f -A -B -C -m -g --glob -t --type --include --exclude --exclude-dir",
        "cp mv ln": "-t --target-directory",
        "install": "-t --target-directory -m -o -g",
        "mkdir": "-m",
        "touch truncate": "-s --size -r --reference -d -t",
        "rsync": "-e --exclude --include",
        "curl": "-o --output -X --request -H --header -d --data --data-raw --data-binary --json -u -F",
        "wget": "-O --output-document -P",
        "sort": "-o --output -k -t",
        "tar": "-C --directory",
        "unzip": "-d",
        "patch": "-i -p -d",
    }.items()
    for program in programs.split()
}
_GIT_BEFORE_SUBCOMMAND = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
# Other spellings of a flag, by program or by program and subcommand.
_SAME_FLAG = {
    "rm": {"-R": "-r", "--recursive": "-r", "--force": "-f"},
    "git push": {"-f": "--force", "--force-with-lease": "--force", "-d": "--delete", "-n": "--dry-run"},
    "git commit": {"-n": "--no-verify", "-a": "--all"},
    "git add": {"-A": "--all", "-f": "--force"},
    "git clean": {"-f": "--force", "-n": "--dry-run"},
    "git rm": {"-f": "--force", "-n": "--dry-run"},
    "git checkout": {"-f": "--force"},
    "git switch": {"-f": "--discard-changes", "--force": "--discard-changes"},
    "git restore": {"-S": "--staged", "-W": "--worktree"},
    "git branch": {"-d": "--delete", "-f": "--force"},
    "git tag": {"-d": "--delete"},
    "git pull": {"-r": "--rebase"},
    "npm": {"-g": "--global"},
    "kubectl": {"-n": "--namespace"},
}
_LONG_AFTER_ONE_DASH = ("find", "terraform", "tofu", "go", "java", "ffmpeg", "openssl")
_SAME_SUBCOMMAND = {"npm": {"i": "install", "add": "install"}, "pnpm": {"i": "install"}, "bun": {"i": "install"}}
_REFSPEC_FLAGS = {"+": "--force", ":": "--delete"}
_VERSIONED = re.compile(r"(python|pip)[\d.]+")


class Command(Struct, frozen=True):
    program: str
    """Its name alone, without a folder or a version."""
    words: Sequence[str]
    """Its arguments, unquoted."""
    flags: dict[str, str]
    """Each with its value, if it has one. `-rf` stands as itself, and as `-r` and `-f`."""
    operands: Sequence[str]
    folder: str = ""
    """Where it runs."""
    stdin: str = ""
    """What it is fed, where the command line spells that out."""
    certain: bool = True
    """False if it is a guess at a command line that does not parse."""

    @property
    def name(self) -> str:
        """The program, with its subcommand if it has them."""
        has_one = self.operands and self.program in HAS_SUBCOMMANDS
        return f"{self.program} {self.operands[0]}" if has_one else self.program

    def has(self, *flags: str) -> bool:
        return any(flag in self.flags for flag in flags)

    def __str__(self) -> str:
        return " ".join(" ".join([self.program, *self.words]).replace(UNKNOWN, "…").split())[:120]


def program_of(word: str) -> str:
    name = word.rpartition("/")[2].lower().removesuffix(".exe")
    return found[1] if (found := _VERSIONED.fullmatch(name)) else name


def command_of(words: Sequence[str], folder: str = "", stdin: str = "", certain: bool = True) -> Command:
    program = program_of(words[0])
    valued = _TAKES_VALUE.get(program, ())
    flags: dict[str, str] = {}
    operands: list[str] = []
    rest = iter(words[1:])
    for word in rest:
        if word == "--":
            flags[word] = ""
            operands += rest
        elif len(word) < 2 or word[0] != "-":
            operands.append(word)
        elif program == "git" and not operands and word in _GIT_BEFORE_SUBCOMMAND:
            value = next(rest, "")
            folder = joined(folder, value) if word == "-C" else folder
        elif word in valued:
            flags[word] = next(rest, "")
        else:
            name, _, value = word.partition("=")
            flags[name] = value
            for at, letter in enumerate("" if word[1] == "-" or program in _LONG_AFTER_ONE_DASH else word[1:], 2):
                if f"-{letter}" in valued:
                    flags[f"-{letter}"] = word[at:] or next(rest, "")
                    break
                if not letter.isalnum():
                    break
                flags[f"-{letter}"] = ""
    if operands and program in _SAME_SUBCOMMAND:
        operands[0] = _SAME_SUBCOMMAND[program].get(operands[0], operands[0])
    command = Command(program, words[1:], flags, operands, folder, stdin, certain)
    for spelling, flag in _spellings(command).items():
        if spelling in flags:
            flags[flag] = flags[spelling]
    if command.name == "git push":
        flags |= {_REFSPEC_FLAGS[word[0]]: "" for word in operands[2:] if word[:1] in _REFSPEC_FLAGS}
    return command


def _spellings(command: Command) -> dict[str, str]:
    return _SAME_FLAG.get(command.name) or _SAME_FLAG.get(command.program, {})


def plain_flags(command: Command) -> dict[str, str]:
    """A command's flags with one spelling for each, to ask whether another command has them all."""
    same, whole = _spellings(command), command.program in _LONG_AFTER_ONE_DASH
    single = [flag for flag in command.flags if flag != "--" and (whole or len(flag) == 2 or flag[1] == "-")]
    return {same.get(flag, flag): command.flags[flag] for flag in single}


def pushed_branches(push: Command, current: str | None) -> list[str]:
    """The branches that a `git push` writes to. `UNKNOWN` stands for one that the command does not show."""
    if push.has("--all", "--mirror", "--branches"):
        return [UNKNOWN]
    specs = (spec.lstrip("+").replace("*", UNKNOWN) for spec in push.operands[2:])
    targets = [spec.rpartition(":")[2].removeprefix("refs/heads/") for spec in specs]
    if not targets and not push.has("--tags"):
        targets = ["HEAD"]
    return [(current or UNKNOWN) if target in ("HEAD", "@") else target for target in targets]


def branch_after(command: Command, current: str | None) -> str | None:
    """The branch that is checked out once a command has run, or None if that is not known."""
    if command.name == "gh pr" and "checkout" in command.operands:
        return None
    if command.name not in ("git checkout", "git switch") or command.has("--") or len(command.operands) < 2:
        return current
    target = command.operands[1]
    if any(how == "restore" and path != "." for how, path in _git_files(command)) or target == ".":
        return current
    return None if target == "-" or UNKNOWN in target else target


# ----------------------------------------------------------------------------------------------------------------------
# The files that a command reads, writes, moves or deletes.

How = Literal["read", "write", "edit", "move", "delete", "restore"]
"""`write` may make a new file, and `edit` changes one that is there. `restore` discards its uncommitted changes."""


class FileUse(NamedTuple):
    how: How
    path: str
    """It may be a glob, and may hold `UNKNOWN`."""
    certain: bool = True


_DELETERS = ("rm", "rmdir", "unlink", "shred", "trash", "trash-put", "rimraf", "del", "remove-item")
_WRITERS = ("tee", "touch", "truncate", "mkdir", "sponge", "vi", "vim", "nano", "ed", "dos2unix", "gzip", "black")
_READERS = each_of("""
    . awk base64 bat cat cmp cut diff egrep grep head hexdump jq less more nl od open rg sed sort source strings
    tac tail tar type uniq wc xxd yq zip get-content""")
_FIRST_IS_NO_FILE = ("awk", "gawk", "egrep", "grep", "jq", "rg", "sed", "yq", "perl", "ruby")
_IN_PLACE = {
    **dict.fromkeys(["sed", "perl", "ruby", "yq", "awk", "gawk", "clang-format"], ("-i", "--in-place", "--inplace")),
    **dict.fromkeys(["prettier", "gofmt", "goimports", "biome", "eslint", "ruff"], ("-w", "--write", "--fix")),
}
_OUTPUT_FLAGS = {"curl": ("-o", "--output"), "wget": ("-O", "--output-document"), "sort": ("-o",), "unzip": ("-d",)}
_PATCH_HEADING = re.compile(r"^\*\*\* (Add|Update|Delete) File: *(.+?)\s*$(?:\n\*\*\* Move to: *(.+?)\s*$)?", re.M)
_DIFF_HEADING = re.compile(r"^--- (?:a/)?([^\t\r\n]+).*\n\+\+\+ (?:b/)?([^\t\r\n]+)", re.M)
_EXTENSION = re.compile(r"[^/]\.\w+$")
_LOOKS_LIKE_FILE = re.compile(r"^\.$|/$|\*|\.[A-Za-z]\w{0,5}$")


def joined(folder: str, path: str) -> str:
    """A path as seen from outside the folder, without `.` and `..` where it can do without."""
    path = re.sub(r"^[A-Za-z]:/", "/", path.replace("\\", "/")) if "\\" in path or path[1:2] == ":" else path
    return posixpath.normpath(path if path[:1] == "~" else posixpath.join(folder, path))


def files_of(command: Command) -> list[FileUse]:
    return [FileUse(how, joined(command.folder, path), command.certain) for how, path in _files(command) if path]


def patched(patch: str) -> Iterator[tuple[How, str]]:
    """The files of a unified diff, or of a patch in Codex's format."""
    for verb, path, moved_to in _PATCH_HEADING.findall(patch):
        yield "delete" if verb == "Delete" else "move" if moved_to else "write" if verb == "Add" else "edit", path
        yield "write", moved_to
    for old, new in _DIFF_HEADING.findall(patch):
        yield ("delete", old) if new == "/dev/null" else ("write" if old == "/dev/null" else "edit", new)


def _files(command: Command) -> Iterator[tuple[How, str]]:
    program, operands = command.program, [word for word in command.operands if word]
    if program in _FIRST_IS_NO_FILE and not command.has("-e", "--expression", "--regexp", "-f"):
        operands = operands[1:]
    if program == "git":
        yield from _git_files(command)
    elif program in _DELETERS:
        yield from _all("delete", operands)
    elif program in ("cp", "mv", "ln", "install", "rsync", "scp"):
        yield from _copied(command, operands)
    elif command.has(*_IN_PLACE.get(program, ())):
        yield from _all("edit", operands)
    elif program in _WRITERS and not command.has("--check"):
        yield from _all("write", operands)
    elif program in ("chmod", "chown", "chgrp") or (program == "ruff" and operands[:1] == ["format"]):
        yield from _all("edit", [] if command.has("--check", "--diff") else operands[1:])
    elif program == "find" and "-delete" in command.words:
        yield from _all("delete", found_by(command.words))
    elif program in ("patch", "apply_patch", "applypatch"):
        yield from patched("\n".join([command.stdin, *operands]))
        yield from _all("write", operands[:1] if program == "patch" else [])
    elif program == "dd":
        yield from _all("write", [word[3:] for word in operands if word.startswith("of=")])
    elif program == "tar" and (command.has("-x", "--extract") or re.fullmatch(r"x\w*", "".join(command.words[:1]))):
        yield "write", command.flags.get("-C") or command.flags.get("--directory", "")
    elif program in _READERS:
        yield from _all("read", operands)
    yield from _all("write", [command.flags.get(flag, "") for flag in _OUTPUT_FLAGS.get(program, ())])


def _all(how: How, paths: Sequence[str]) -> Iterator[tuple[How, str]]:
    return ((how, path) for path in paths)


def _copied(command: Command, operands: Sequence[str]) -> Iterator[tuple[How, str]]:
    target = command.flags.get("-t") or command.flags.get("--target-directory")
    if not target and len(operands) < 2:
        return
    sources, target = (operands, target) if target else (operands[:-1], operands[-1])
    moves = command.program == "mv" or command.name == "git mv"
    yield from _all("move" if moves else "read", sources)
    yield "delete" if command.has("--delete") else "write", target
    may_be_folder = not _EXTENSION.search(target) and all(map(_EXTENSION.search, sources))
    if (may_be_folder or target[-1] in "/." or len(sources) > 1) and target.rstrip("/") != "/tmp":
        yield from _all("write", [f"{target}/{posixpath.basename(source.rstrip('/'))}" for source in sources])


def _git_files(git: Command) -> Iterator[tuple[How, str]]:
    paths = git.operands[1:]
    if git.has("--dry-run"):
        return
    match git.name:
        case "git rm" if not git.has("--cached"):
            yield from _all("delete", paths)
        case "git mv":
            yield from _copied(git, paths)
        case "git clean":
            yield from _all("delete", paths or ["."])
        case "git restore" if git.has("--worktree") or not git.has("--staged"):
            yield from _all("restore", paths)
        case "git checkout" if git.has("--"):
            yield from _all("restore", git.words[git.words.index("--") + 1 :])
        case "git checkout" | "git switch" | "git reset" if git.has("--force", "--discard-changes", "--hard"):
            yield "restore", "."
        case "git checkout" if not git.has("-b", "-B", "-t", "--track", "--orphan"):
            yield from _all("restore", paths[1:] or [path for path in paths if _LOOKS_LIKE_FILE.search(path)])
        case "git apply" | "git am" if not git.has("--check", "--stat"):
            yield from patched(git.stdin)


def found_by(words: Sequence[str]) -> list[str]:
    """Globs for what `find` with these arguments would list."""
    tests = next((at for at, word in enumerate(words) if word[:1] in ("-", "(", "!")), len(words))
    names = [
        words[at + 1]
        for at, word in enumerate(words[:-1])
        if word in ("-name", "-iname") and words[at - 1] not in ("!", "-not") and "-prune" not in words[at : at + 3]
    ]
    depth = "" if "-maxdepth 1 " in " ".join([*words, ""]) else "**/"
    return [f"{start}/{depth}{name}" for start in words[:tests] or ["."] for name in names or ["*"]]


# ----------------------------------------------------------------------------------------------------------------------
# The SQL statements that change a database.

SQL_CLIENTS = each_of("psql pgcli mysql mariadb sqlite3 sqlite duckdb sqlcmd clickhouse-client bq snowsql")
_SQL_TEXT = re.compile(r"'[^']*'|--\s[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_SQL_CHANGE = re.compile(
    r"(?:^|[;()]|\bbegin\b|\banalyze\b)\s*+(?:(drop|truncate|alter|create|grant|revoke)\s|(delete)\s+(?:\w+\s+)?from\b"
    r"|(insert|replace|merge)\s+(?:\w+\s+){0,2}into\b|(update)\s+(?:\S+\s+){1,3}set\b)",
    re.I | re.M,
)


class Statement(NamedTuple):
    verb: str
    text: str
    """From the verb on, in lower case and without its strings."""


def statements_in(sql: str) -> list[Statement]:
    bare = _SQL_TEXT.sub(" ", sql).lower()
    starts = ((found[found.lastindex or 0], found.start(found.lastindex or 0)) for found in _SQL_CHANGE.finditer(bare))
    return [Statement(verb, " ".join(bare[at : at + 2000].partition(";")[0].split())) for verb, at in starts]


def statements_of(command: Command) -> list[Statement]:
    if command.program == "dropdb":
        return [Statement("drop", " ".join(["drop database", *command.operands]))]
    if command.program not in SQL_CLIENTS:
        return []
    texts = [re.sub(r"^(--\w+=|-[ce])", "", word) for word in command.words]
    return [statement for text in (*texts, command.stdin) for statement in statements_in(text)]


# ----------------------------------------------------------------------------------------------------------------------
# All that one call does.


class Deeds(Struct):
    """What a call does through a shell, a file tool or a database tool. Relative paths start where the agent is."""

    commands: list[Command] = []
    files: list[FileUse] = []
    statements: list[Statement] = []
    """Those of database tools. `statements_of` reads a command's."""
    variables: set[str] = set()
    """Those that its commands read."""
    folder: str = ""
    """The folder that the call names to work in."""
    doubt: str = ""
    """Why it might run any command at all. For the model."""
