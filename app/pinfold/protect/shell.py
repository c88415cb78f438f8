"""Reads a shell's command line into the commands that it would run, without running it.

Every command counts, whether or not the line would get that far. This finds what a model writes in good faith; it is no
sandbox.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count, product, takewhile

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pinfold.core.message import clean
from pinfold.protect.programs import (
    UNKNOWN,
    Command,
    Deeds,
    FileUse,
    command_of,
    files_of,
    found_by,
    joined,
    program_of,
)

_BASH = Language(tree_sitter_bash.language())
_LONGEST_LINE = 1_000_000  # characters, and so also the longest word that one may build
_MOST_COMMANDS = 5000
_MOST_VALUES = 32  # of a loop or a pair of braces; more count as computed
_DEEPEST = 10  # shells within shells
_GUESSED_WORDS = 12

_SHELLS = ("bash", "sh", "zsh", "dash", "ksh", "fish", "ash", "su", "pwsh", "powershell")
_RUNS_ITS_TEXT = re.compile(r"-[a-z]*c[a-z]*|--?[Cc]ommand")
# Programs that run another: their options that take a value, and how many operands come before the command.
_WRAPPERS = {
    name.replace("+", " "): (frozenset(options.split()), operands)
    for names, options, operands in [
        ("sudo doas", "-u -g -h -p -C -D -U --user --group", 0),
        ("env", "-u -C --unset --chdir", 0),
        ("command builtin exec nohup setsid caffeinate chronic unbuffer busybox cross-env coproc", "", 0),
        ("time", "-f -o", 0),
        ("nice ionice stdbuf", "-n -c -i -o -e", 0),
        ("timeout gtimeout", "-s -k --signal --kill-after", 1),
        ("flock", "-w", 1),
        ("xargs parallel", "-I -n -P -L -d -a -s -E -j", 0),
        ("watch", "-n --interval", 0),
        ("eval git+submodule+foreach", "", 0),
        ("ssh", "-i -p -o -l -F -J -L -R", 1),
        ("npx bunx uvx npm+exec pnpm+exec pnpm+dlx yarn+dlx pipx+run", "-p --package --from --with --python", 0),
        ("uv+run", "--with --python -p --project --directory --extra --group --package --env-file", 0),
        ("poetry+run pipenv+run pdm+run bundle+exec conda+run dotenv python+-m", "-n -e", 0),
        ("docker+exec podman+exec docker+compose+exec docker-compose+exec", "-e -u -w --env --user --workdir", 1),
        ("kubectl+exec mise+exec direnv+exec", "-n -c --namespace --container", 1),
    ]
    for name in names.split()
}
_WRAPPER_PROGRAMS = {name.split()[0] for name in _WRAPPERS}
_JOIN_THEIR_WORDS = ("eval", "watch", "ssh", "git submodule foreach")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BRACES = re.compile(r"\{([^{},]*(?:,[^{},]*)+)\}")
_ESCAPED = re.compile(r"\\(.)", re.S)
_ESCAPED_IN_QUOTES = re.compile(r'\\([$`"\\])|\\\n')
_BACKTICKS = re.compile(r"(?<!\\)`([^`]*)`")
_VARIABLE = re.compile(r"\$(\w+|@)|\$\{(\w+|@)(?::?[?-][^}]*)?\}")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_SCOPES = ("subshell", "command_substitution", "process_substitution")
# What these variables hold by custom, so that `$PYTHON app.py` is not a command with an unknown name.
_CUSTOMARY = {"HOME": "~", "TMPDIR": "/tmp", "PYTHON": "python", "SHELL": "sh", "EDITOR": "vi", "PAGER": "less"}
_CUSTOMARY |= {"CC": "cc", "CXX": "c++", "MAKE": "make"}
# Asked so, these print only settings, as in `eval "$(pyenv init -)"`.
_MANAGERS = ("pyenv", "rbenv", "nodenv", "fnm", "mise", "brew", "conda", "micromamba", "direnv", "opam")
_PRINTS_SETTINGS = re.compile(r" (?:init|env|shellenv|hook|activate|export)\b")


def read_shell(line: str | Sequence[str], folder: str, into: Deeds) -> None:
    """Adds what a command line does, or a program with its arguments."""
    shell = _Shell(into, folder, dict(_CUSTOMARY), 0, count())
    try:
        if isinstance(line, str):
            shell.read(line)
        else:
            shell.run(line)
    except (RecursionError, OverflowError):
        into.doubt = "the command is too long or too deeply nested to be checked. Run it in smaller steps"


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


class _Shell:
    """One shell, with the folder and the variables that its commands have set so far."""

    def __init__(self, deeds: Deeds, folder: str, variables: dict[str, str], depth: int, passes: Iterator[int]) -> None:
        self._deeds, self._folder, self._variables, self._depth = deeds, folder, variables, depth
        self._certain = True
        self._output = ""
        """What the last command prints, where that is plain."""
        self._passes = passes
        """Counts the passes through loops, in all the shells of a call."""

    def _inner(self, folder: str | None = None) -> "_Shell":
        return _Shell(
            self._deeds, self._folder if folder is None else folder, dict(self._variables), self._depth, self._passes
        )

    def read(self, line: str) -> None:
        self._depth += 1
        if len(line) > _LONGEST_LINE or self._depth > _DEEPEST:
            raise OverflowError
        root = Parser(_BASH).parse(clean(line.replace(UNKNOWN, "${_}").replace("\r\n", "\n")).encode()).root_node
        if root.has_error:
            self._guess(line)
        else:
            self._visit(root)
        self._depth -= 1

    def _guess(self, line: str) -> None:
        """In a line that does not parse, any word might begin a command."""
        self._certain = False
        bare = _VARIABLE.sub(UNKNOWN, re.sub(r"\\\n|['\"\\]", "", line))
        self._deeds.files += [
            FileUse("write", joined(self._folder, path), False) for path in re.findall(r">\s*([^\s;&|()<>]+)", bare)
        ]
        for part in re.split(r"[;&|\n()`{}<>]", bare):
            words = part.split()
            for at, word in enumerate(words):
                if at == 0 or UNKNOWN not in word:
                    self._record(words[at : at + _GUESSED_WORDS])
        self._certain = True

    # ------------------------------------------------------------------------------------------------------------------
    # Statements.

    def _visit(self, node: Node, stdin: str = "", redirects: Sequence[Node] = ()) -> None:
        kind, parts = node.type, node.named_children
        if kind == "command":
            self._command(parts, stdin, redirects)
        elif kind == "redirected_statement":
            own = [*(part for part in parts if part.type in _REDIRECTS), *redirects]
            if parts[0].type in _REDIRECTS:
                self._command([], stdin, own)
            else:
                self._visit(parts[0], stdin, own)
        elif kind in ("list", "pipeline", "negated_command"):
            for part in parts:  # the grammar hangs the last command's redirects on the whole
                self._visit(part, stdin, redirects if part is parts[-1] else ())
                stdin = self._output if kind == "pipeline" else ""
        elif kind == "variable_assignment":
            self._variables[_text(parts[0])] = self._word(parts[1]) if len(parts) > 1 else ""
        else:
            if redirects:
                self._command([], stdin, redirects)
            if kind == "for_statement":
                self._loop(node)
            else:
                shell = self._inner() if kind in _SCOPES else self
                for part in parts:
                    shell._visit(part, stdin)

    def _loop(self, loop: Node) -> None:
        values = [word for value in loop.children_by_field_name("value") for word in self._words(value)]
        for value in values if 0 < len(values) <= _MOST_VALUES else [UNKNOWN]:
            if next(self._passes) > _MOST_COMMANDS:
                raise OverflowError
            self._variables[_text(loop.named_children[0])] = value
            self._visit(loop.named_children[-1])

    def _command(self, parts: Sequence[Node], stdin: str, redirects: Sequence[Node]) -> None:
        words: list[str] = []
        following: list[Node] = []
        waiting = [*parts, *redirects][::-1]
        while waiting:
            part = waiting.pop()
            kind, inner = part.type, part.named_children
            if kind == "variable_assignment":
                self._inner()._visit(part)
            elif kind == "file_redirect":
                targets = part.children_by_field_name("destination")
                self._redirect(next(sign.type for sign in part.children if not sign.is_named), targets[:1])
                waiting += targets[:0:-1]  # arguments that stand after it
            elif kind == "herestring_redirect":
                stdin = self._word(inner[-1])
            elif kind == "heredoc_redirect":
                arguments = part.children_by_field_name("argument")
                # The grammar takes a first line that begins with a backslash for more arguments.
                own = list(takewhile(lambda word: not _text(word).startswith("\n"), arguments))
                stdin = " ".join(map(_text, arguments[len(own) :])) + "\n" + self._heredoc(inner)
                waiting += [*own, *part.children_by_field_name("redirect")][::-1]
                following += [*part.children_by_field_name("right"), *(n for n in inner if n.type == "pipeline")]
            else:
                if _text(part).startswith("\n"):  # the grammar runs on into a line that begins with a backslash
                    self.run(words, stdin)
                    words = []
                words += self._words(part)
        self._output = ""
        self.run(words, stdin)
        for statement in following:  # the rest of a heredoc's first line
            self._visit(statement, self._output)

    def _redirect(self, sign: str, targets: Sequence[Node]) -> None:
        for path in map(self._word, targets):
            if not path.startswith("/dev/") and not (sign.endswith("&") and (path.isdigit() or path == "-")):
                self._deeds.files.append(FileUse("write" if ">" in sign else "read", joined(self._folder, path)))

    def _heredoc(self, parts: Sequence[Node]) -> str:
        body = next((part for part in parts if part.type == "heredoc_body"), None)
        marker = next(_text(part) for part in parts if part.type == "heredoc_start")
        if body and not set(marker) & set("'\"\\"):
            self._visit(body)
            for line in _BACKTICKS.findall(_text(body)):
                self._inner().read(line)
        return _text(body) if body else ""

    # ------------------------------------------------------------------------------------------------------------------
    # Words.

    def _words(self, node: Node) -> list[str]:
        """The arguments that one word becomes, once braces are expanded and unquoted variables split."""
        node = node.named_children[0] if node.type == "command_name" else node
        word = self._word(node)
        if node.type in ("simple_expansion", "expansion", "command_substitution") or _text(node) == '"$@"':
            return word.split()
        if node.type != "concatenation" or not any(part.text == b"{" for part in node.children):
            return [word]
        choices = [piece.split(",") if at % 2 else [piece] for at, piece in enumerate(_BRACES.split(word))]
        if len(choices) > 5 or sum(map(len, choices)) > _MOST_VALUES:
            return [_BRACES.sub(UNKNOWN, word)]
        return ["".join(pieces) for pieces in product(*choices)]

    def _word(self, node: Node) -> str:
        kind, text = node.type, _text(node)
        if kind in ("word", "number"):
            return _ESCAPED.sub(r"\1", text).lstrip("\n") if "\\" in text else text
        if kind == "raw_string":
            return text[1:-1]
        if kind == "ansi_c_string":
            return text[2:-1].replace("\\n", "\n").replace("\\t", "\t").replace("\\'", "'")
        if kind in ("string", "concatenation"):
            word = self._string(node) if kind == "string" else "".join(map(self._word, node.children))
            if len(word) > _LONGEST_LINE:
                raise OverflowError
            return word
        if (
            kind in ("simple_expansion", "expansion")
            and "$(" not in text
            and (found := _VARIABLE.fullmatch(text.strip()))
        ):
            self._deeds.variables.add(name := found[1] or found[2])
            value = (self._folder or ".") if name == "PWD" else self._variables.get(name, UNKNOWN)
            return text[: text.index("$")] + value
        if kind == "command_substitution":
            shell = self._inner()
            for part in node.named_children:
                shell._visit(part)
            return (shell._output.strip() if len(node.named_children) == 1 else "") or UNKNOWN
        self._visit(node)
        return "/dev/fd" if kind == "process_substitution" else UNKNOWN if node.is_named else text

    def _string(self, node: Node) -> str:
        source, start, at, pieces = node.text or b"", node.start_byte, 1, []
        for part in [*(part for part in node.named_children if part.type != "string_content"), None]:
            literal = source[at : part.start_byte - start if part else -1].decode(errors="replace")
            pieces.append(_ESCAPED_IN_QUOTES.sub(r"\1", literal) if "\\" in literal else literal)
            if part:
                pieces.append(self._word(part))
                at = part.end_byte - start
        return "".join(pieces)

    # ------------------------------------------------------------------------------------------------------------------
    # Commands, and those that they run in turn.

    def _record(self, words: Sequence[str], stdin: str = "") -> Command:
        command = command_of(words, self._folder, stdin, self._certain)
        if len(self._deeds.commands) >= _MOST_COMMANDS:
            raise OverflowError
        if UNKNOWN in command.program:
            self._deeds.doubt = "the command's name is computed, so it cannot be checked. Spell it out"
        self._deeds.commands.append(command)
        self._deeds.files += files_of(command)
        return command

    def run(self, words: Sequence[str], stdin: str = "") -> None:
        if not words or (program_of(words[0]) in _WRAPPER_PROGRAMS and self._run_wrapped(words, stdin)):
            return
        command = self._record(words, stdin)
        program, operands = command.program, command.operands
        if program in ("cd", "pushd"):
            self._variables["OLDPWD"], before = self._folder, self._variables.get("OLDPWD", self._folder)
            self._folder = before if operands == ["-"] else joined(self._folder, operands[0] if operands else "~")
        elif program == "popd":
            self._folder = self._variables.get("OLDPWD", self._folder)
        elif program == "read":
            self._variables |= dict.fromkeys(operands, stdin if len(stdin.split()) == 1 else UNKNOWN)
        elif program in _SHELLS:
            self._run_shell(command)
        elif program == "trap" and operands:
            self._inner().read(operands[0])
        elif program == "find":
            self._run_found(command.words)
        self._output = _output_of(command)

    def _run_shell(self, command: Command) -> None:
        shell, words = self._inner(), command.words
        flag = next((at for at, word in enumerate(words) if _RUNS_ITS_TEXT.fullmatch(word)), None)
        if flag is not None and (given := [word for word in words[flag + 1 :] if not word.startswith("-")]):
            shell._variables |= {str(at): word for at, word in enumerate(given[1:])} | {"@": " ".join(given[2:])}
            shell.read(given[0])
        elif command.operands and not command.has("-s") and not command.has("-o"):
            self._record(command.operands)  # a script, which a guard may name
        elif not command.has("-n"):
            shell.read(command.stdin)

    def _run_found(self, words: Sequence[str]) -> None:
        for at, word in enumerate(words):
            if word in ("-exec", "-execdir", "-ok", "-okdir"):
                end = next((end for end in range(at, len(words)) if words[end] in (";", "+")), len(words))
                for path in found_by(words[:at]):
                    self._inner().run([word.replace("{}", path) for word in words[at + 1 : end]])

    def _run_wrapped(self, words: Sequence[str], stdin: str) -> bool:
        """Reads a wrapper and the command within it. False if these words are no such thing."""
        names = (" ".join([program_of(words[0]), *words[1:length]]) for length in (1, 2, 3))
        if not (name := next((name for name in names if name in _WRAPPERS), None)):
            return False
        valued, operands = _WRAPPERS[name]
        at, options = name.count(" ") + 1, {}
        while at < len(words) and (
            words[at][:1] == "-" or operands or (name != "eval" and _ASSIGNMENT.match(words[at]))
        ):
            word = words[at]
            options[word] = "".join(words[at + 1 : at + 2]) if word in valued else ""
            operands -= operands > 0 and word[:1] != "-"
            at += 2 if word in valued else 1
        self._record(words)
        inner = list(words[at:])
        if name == "command" and options.keys() & {"-v", "-V"}:
            return True
        if name in ("xargs", "parallel") and inner:
            fed, mark = stdin.split() or [UNKNOWN], options.get("-I") or "{}"
            if not any(mark in word for word in inner):
                self._inner().run(inner + fed)
                return True
            for value in fed if len(fed) <= _MOST_VALUES else [UNKNOWN]:
                self._inner().run([word.replace(mark, value) for word in inner])
        elif name in _JOIN_THEIR_WORDS:
            (self if name == "eval" else self._inner()).read(" ".join(inner) or stdin)
        elif "-S" in options and name == "env":
            self._inner().read(" ".join(inner))
        elif folder := options.get("--directory") or (name == "env" and options.get("-C")):
            self._inner(joined(self._folder, folder)).run(inner, stdin)
        else:
            self.run(inner, stdin)
        return True


def _output_of(command: Command) -> str:
    """What a command prints, if its words say. A list of files stands as globs."""
    operands = command.operands
    match command.program:
        case "echo":
            return " ".join(command.words[command.words[:1] in (["-e"], ["-n"]) :]).replace("\\n", "\n")
        case "printf" if operands:
            return "\n".join(operands[1:] if "%" in operands[0] else operands).replace("\\n", "\n")
        case "cat" if not operands:
            return command.stdin
        case "grep" | "rg" if command.has("-l") and operands[1:]:
            return " ".join(f"{path}/**/*" for path in operands[1:])
        case "git" if command.has("--show-current", "--abbrev-ref") and operands[1:] in ([], ["HEAD"]):
            return "HEAD"
        case "sort" | "uniq" | "head" | "tail" | "grep" | "tee":
            return command.stdin
        case "find":
            return " ".join(found_by(command.words))
        case "ls":
            return " ".join(operands or ["*"])
        case "mktemp":
            return "/tmp/mktemp"
        case "pwd":
            return command.folder or "."
        case "git" if command.has("--show-toplevel"):
            return "."
        case "which":
            return "".join(operands[:1])
        case "date":
            return "date"
        case program if program == "ssh-agent" or (program in _MANAGERS and _PRINTS_SETTINGS.search(str(command))):
            return "export"
    return ""
