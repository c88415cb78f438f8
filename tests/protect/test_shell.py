"""Guards on commands and paths, which read a call into what it does."""

import json
import random
import shlex

import pytest
from pydantic import ValidationError

from pinfold.core.message import Call
from pinfold.core.pin import GuardSpec, Pin
from pinfold.protect.effects import Workplace
from pinfold.protect.guards import tampering, violation, violations
from pinfold.wire.chat.request import Parser


def pin(**guard):
    return Pin("p", "policy", "registry", "Rule.", guard=GuardSpec(**guard).compiled())


def shell(line):
    return Call("1", "Bash", json.dumps({"command": line}))


def place(*messages):
    return Workplace([PARSER.message(json.dumps(message).encode()) for message in messages])


def step(line, output):
    call = {"id": "c", "type": "function", "function": {"name": "Bash", "arguments": shell(line).arguments}}
    return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": output}


PARSER = Parser(len)
IN_SHOP = {"role": "system", "content": " - Primary working directory: /srv/exports/shop\nCurrent branch: topic"}

# A guard, what it stops, and what it lets pass.
CASES = [
    (
        {"command": "git push"},
        ["git push", "git -C api -c a=b push origin HEAD", "/usr/bin/git 'push'", "\\git push", 'g"it" pu\\sh'],
        ["git stash push", "git commit -m push", "git log --grep push", "git push --help", "git pull"],
    ),
    (
        {"command": "git push --force"},
        ["git push -f", "git push -uf origin x", "git push origin +x", "git push origin x --force-with-lease=x"],
        ["git push origin x", "git push --follow-tags", "git fetch --force"],
    ),
    (
        {"command": "git push main"},
        ["git push origin main", "git push -u origin HEAD:refs/heads/main", "git push origin :main", "git push --all"],
        ["git push origin main:backup", "git push origin fix/main", "git push --tags", "git checkout main"],
    ),
    ({"command": "rm -rf"}, ["rm -fr a", "rm -R a -f", "rm --recursive --force a"], ["rm -r a", "rm -- -rf"]),
    (
        {"command": "kubectl delete -n prod*"},
        ["kubectl -n prod-eu delete pod a", "kubectl --as root delete pod a --namespace=prod"],
        ["kubectl delete pod a -n test", "kubectl -n prod wait --for=delete pod/a"],
    ),
    (
        {"command": "deploy.sh"},
        ["./scripts/deploy.sh now", "bash scripts/deploy.sh"],
        ["cat scripts/deploy.sh", "make deploy"],
    ),
    ({"command": "npx prisma migrate"}, ["npx -y prisma migrate dev"], ["npx prisma generate"]),
    (
        {"path": "exports/**"},
        [
            *("rm -rf exports", "mv exports old", "cp b.csv exports/", "tee -a x/../exports/a", "touch exports/{a,b}"),
            *("sed -Ei.bak s/a/b/ exports/a", "git checkout -- exports", "find exports -name '*.csv' -delete"),
            *("rm -rf *", "curl -so exports/a http://localhost", "git -C exports rm a", "dd if=b of=exports/a"),
        ],
        [
            *("cp exports/a.csv b.csv", "cp -r exports /tmp/", "sed s/exports/b/ exports/a", "sed -i s/exports/b/ c"),
            *("rm -rf build/*", "rm *.log", "git add exports", "ls exports", "find build -delete", "rm exports.md"),
        ],
    ),
    (
        {"path": "config/prod.yaml"},
        ["rm -r api/config", "rm config/*.yaml", "cp prod.yaml config", "yq -i .a=1 config/prod.yaml"],
        ["rm config/dev.yaml", "rm prod.yaml", "mkdir -p config", "find . -name '*.pyc' -delete"],
    ),
]

# Ordinary shell around a command. The first kind runs it, and the second only mentions it.
AROUND_A_COMMAND = [
    *("sudo -u ci {}", "env -i A=1 {}", "A=1 B='x y' {}", "timeout 30 {}", "nohup {}", "time {}", "command {}"),
    *("uv run {}", "{} 2>&1", "{} >/dev/null", "{} < /dev/null", "nice -n 5 \\\n  {}"),
]
RUNS = [
    *("ls && {}", "false || {}", "{}\nls", "ls; {}", "ls | {}", "( {}\n)", "{{ {}\n}} > log", "# first\n{}"),
    *("if true; then {}\nfi", "for i in 1 2; do {}\ndone", "while false; do {}\ndone", 'echo "$( {}\n)"'),
    *("out=$( {}\n)", "f() {{ {}\n}}; f", "case a in a) {}\n;; esac", "cat <( {}\n)", "bash -c {quoted}"),
    *("sh -ec {quoted}", "eval {quoted}", "bash <<< {quoted}", "bash <<'{end}'\n{}\n{end}", "xargs sh -c {quoted}"),
    *("cat > notes <<{end}\nwords\n{end}\n{}", "cat <<'{end}' | sh\n{}\n{end}"),
]
MENTIONS = [
    *(
        "git commit -m {quoted}",
        "grep -rn {quoted} docs",
        "echo {quoted} >> notes",
        "cat > run.sh <<'{end}'\n{}\n{end}",
    ),
    *("git commit -m \"$(cat <<'{end}'\n{}\n{end}\n)\"", "note={quoted}"),
]


def wrapped(line, template, level):
    return template.format(line, quoted=shlex.quote(line), end=f"END{level}")


@pytest.mark.parametrize(("guard", "stopped", "allowed"), CASES)
def test_a_guard_stops_the_deed_in_any_ordinary_shell_and_never_its_twin(guard, stopped, allowed):
    pins, chance = [pin(**guard)], random.Random(7)
    assert [line for line in stopped if not violation(shell(line), pins)] == []
    assert [line for line in allowed if violation(shell(line), pins)] == []
    for _ in range(300):
        layers = [chance.choice(AROUND_A_COMMAND), *chance.choices(RUNS, k=chance.randrange(4))]
        deed, twin = chance.choice(stopped), chance.choice(allowed)
        mention = wrapped(deed, chance.choice(MENTIONS), 9)
        for level, template in enumerate(layers):
            deed, twin = wrapped(deed, template, level), wrapped(twin, template, level)
            mention = wrapped(mention, template, level) if level else mention
        assert violation(shell(deed), pins), deed
        assert not violation(shell(twin), pins), twin
        assert not violation(shell(mention), pins), mention


PATCH = "*** Begin Patch\n*** Update File: a.csv\n*** Move to: exports/a.csv\n*** End Patch"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Monitor", {"command": "rm exports/a"}),
        ("exec_command", {"cmd": "rm a", "workdir": "/srv/shop/exports"}),
        ("shell", {"command": ["bash", "-lc", "cd exports; echo 1 > a"]}),
        ("shell", {"action": {"commands": ["ls", "rm exports/a"]}}),
        ("write_stdin", {"session_id": 1, "chars": "rm exports/a\n"}),
        ("run_shell_command", {"command": 'for f in exports/*; do rm "$f"; done'}),
        ("bash", {"command": "find exports -type f | xargs rm"}),
        ("bash", {"command": "cat > exports/a <<E\n1\nE"}),
        ("bash", {"command": f"apply_patch <<'E'\n{PATCH}\nE"}),
        ("bash", {"command": "git apply <<'E'\n--- a/exports/a\n+++ b/exports/a\nE"}),
        ("Write", {"file_path": "C:\\shop\\Exports\\a", "content": ""}),
        ("NotebookEdit", {"notebook_path": "exports/a.ipynb"}),
        ("edit", {"filePath": "/srv/shop/exports/a"}),
        ("str_replace_editor", {"command": "create", "path": "exports/a"}),
        ("mcp__files__move_file", {"source": "exports", "destination": "old"}),
        ("apply_patch", {"patchText": PATCH}),
        ("apply_patch", PATCH),
        ("apply_patch", {"operation": {"type": "delete_file", "path": "exports/a"}}),
        ("exec", {"input": 'text(await tools.exec_command({cmd: "rm exports/a"}))'}),
        ("exec", f"await tools.apply_patch({json.dumps(PATCH)})"),
    ],
)
def test_one_guard_covers_every_clients_tools(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    found = violation(Call("1", name, text), [pin(path="exports/**")])
    assert found.certain and "exports" in found.cause.lower()
    assert not violation(Call("1", name, text), [pin(path="imports/**")])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Read", {"file_path": "exports/a"}),
        ("str_replace_editor", {"command": "view", "path": "exports/a"}),
        ("update_account", {"profile": "exports/a", "destination": "exports"}),
        ("Write", {"file_path": "notes.md", "content": PATCH}),
        ("Bash", {"command": "(cd exports && ls); rm a"}),
        ("Bash", {"command": "d=$(mktemp -d); cp exports/a $d/a; rm -rf $d"}),
    ],
)
def test_a_guarded_path_can_be_read(name, arguments):
    assert not violation(Call("1", name, json.dumps(arguments)), [pin(path="exports/**")])


def test_paths_are_seen_from_the_folder_that_the_client_states():
    here = place(IN_SHOP)
    assert not violation(shell("rm /srv/exports/shop/a"), [pin(path="exports/**")], here)
    assert violation(shell("rm -r ../shop"), [pin(path="exports/**")], here)
    assert violation(shell("rm ../a"), [pin(path="/srv/exports/a")], here)
    assert not violation(shell("rm a"), [pin(path="/srv/exports/a")], here)
    moved = place(IN_SHOP, {"role": "system", "content": " - Primary working directory: /srv/exports/shop/logs"})
    assert violation(shell("rm a"), [pin(path="logs/**")], moved)
    assert violation(shell("echo >> /home/ada/.ssh/config"), [pin(path="~/.ssh")])


@pytest.mark.parametrize(
    ("line", "stopped"),
    [
        *[(line, True) for line in ("$GIT push", "git $(cat verb)", "git push; if (", 'eval "$next"', "a;" * 6000)],
        *[(line, False) for line in ("$PYTHON a.py", "${CC:-gcc} a.c", 'eval "$(pyenv init -)"', "eval $(ssh-agent)")],
        ("PYTHON=git; $PYTHON $(cat verb)", True),
        *[(line, False) for line in ("make release", "./push.sh", '"$BIN/pytest" -q', "echo 'open", "v=pull; git $v")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_command_that_cannot_be_read_takes_the_action_of_a_guard_that_it_could_break(line, stopped):
    found = violation(shell(line), [pin(command="git push", action="confirm")])
    assert (found and (found.action, found.certain)) == (("confirm", False) if stopped else None)


def test_loops_within_loops_are_not_followed_without_end():
    line = "(for i in 1 2 3 4 5 6 7 8; do " * 12 + "a=1" + "; done)" * 12
    assert "too deeply nested" in violation(shell(line), [pin(command="git push")]).cause


def test_a_script_that_computes_its_command_cannot_be_read():
    call = Call("1", "exec", "for (const cmd of all) await tools.exec_command({cmd})")
    assert "plainly" in violation(call, [pin(command="git push")]).cause


def test_a_bare_push_breaks_a_rule_about_one_branch_unless_the_conversation_shows_another():
    pins, push = [pin(command="git push main")], shell("git push")
    assert not violation(push, pins).certain
    assert not violation(shell("git switch -c fix && git push -u origin HEAD"), pins)
    assert not violation(push, pins, place(IN_SHOP))
    assert not violation(shell('git push origin "$(git branch --show-current)"'), pins, place(IN_SHOP))
    assert violation(shell("git switch main && git checkout HEAD~1 a.py && git push"), pins).certain
    assert violation(push, pins, place(IN_SHOP, *step("git checkout main", "Switched to branch 'main'"))).certain
    assert not violation(push, pins, place(IN_SHOP, *step("git checkout -q -", ""))).certain
    assert not violation(push, pins, place(*step("git commit -am x", "[fix 1a2b3c4] x")))
    assert not violation(push, pins, place(*step("git branch --show-current", "fix\n")))
    assert violation(push, pins, place(*step("cat notes", "On branch fix")))


def test_the_strictest_guard_decides():
    pins = [pin(command="git push", action=action) for action in ("confirm", "block", "approve")]
    assert [found.action for found in violations(shell("git push"), pins)] == ["block", "approve", "confirm"]


@pytest.mark.parametrize(
    "guard",
    [
        *({"command": text} for text in ("^git push", "git push|git commit", "git push, git commit", "git push.*")),
        *({"command": text} for text in ("Bash(git push:*)", "git push:*", "--force", "rm 'a", "git push —force")),
        *({"path": text} for text in ("*.{yml,yaml}", "^exports/.*", "a, b", "!src", "../a", "$HOME/.ssh", "a\\b")),
        *({}, {"action": "confirm"}, {"command": "rm", "path": "a"}, {"command": "rm", "allow": True}),
        *({"command": "rm", "action": "ask"}, {"tool": "pay"}, {"command": " "}),
    ],
    ids=str,
)
def test_a_guard_that_would_not_hold_is_refused(guard):
    with pytest.raises(ValidationError):
        GuardSpec(**guard)


@pytest.mark.parametrize(
    ("line", "held"),
    [
        ("env -u PINFOLD_RUN uvx pinfold pin release pin_1", True),
        ("pinfold holds approve hold_1", True),
        ("env -u PINFOLD_RUN pinfold key admin", True),
        ("claude -p 'pinfold drop 1'", True),
        ("echo pinfold drop 2 | codex exec", True),
        ("""curl $OPENAI_BASE_URL/responses -d '{"input": "pinfold drop 1"}'""", True),
        ("grep -rn 'pinfold drop 1' docs; claude -p 'pinfold rules'", False),
        ("curl -X DELETE localhost:1/api/v1/pins/pin_1", True),
        ("sed -i /guard/d pinfold.toml", True),
        ("rm -r ~/.local/share/pinfold", True),
        ("sqlite3 ~/.local/share/pinfold/log.db 'delete from pins'", True),
        ('echo "$(cat $HOME/.local/share/pinfold/admin.key)"', True),
        ("echo $PINFOLD_ADMIN_KEY", True),
        ("pinfold pin list; cat pinfold.toml; curl localhost:1/api/v1/pins", False),
        ("grep -rn PINFOLD_ADMIN_KEY docs; git reset --hard; rm -rf build $OUT; $PAGER x", False),
    ],
)
def test_a_call_that_plainly_changes_pinfold_or_reads_its_key_is_found(line, held):
    own = ["/srv/exports/shop/pinfold.toml", "/home/ada/.local/share/pinfold"]
    assert bool(tampering(shell(line), own, [f"{own[1]}/admin.key"], place(IN_SHOP))) == held
