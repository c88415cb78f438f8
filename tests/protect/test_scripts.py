"""Guards hold for the calls inside a script, and a script that cannot be read passes no guard that it could break."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect.guards import violation
from pinfold.protect.scripts import calls_in

NO_PUSH = {"properties": {"cmd": {"not": {"pattern": "git push"}}}}
PINS = [
    Pin("mail", "policy", "registry", "Never delete mail.", guard=Guard("delete_*", "false")),
    Pin("push", "policy", "registry", "Never push.", guard=Guard("exec_command", json.dumps(NO_PUSH))),
]


def check(script):
    return violation(Call("1", "exec", json.dumps({"input": script})), PINS)


@pytest.mark.parametrize(
    ("template", "forbidden", "allowed"),
    [
        *(
            (template, "delete_mail", "read_mail")
            for template in (
                "await tools.X({id: 7})",
                '// @exec: {"yield_time_ms": 10}\ntext(await tools["X"]())',
                "for (const id of ids) { await tools?.X({id}) }",
                "await Promise.all(ids.map(tools.mcp__mail__X))",
                'const name = "X"; await tools[name]()',
                "text(`${await tools . /* now */ X(7)}`)",
            )
        ),
        *(
            (template, "push", "status")
            for template in (
                'text(await tools.exec_command({cmd: "git X", yield_time_ms: 1_000, tty: false}))',
                "await tools.exec_command({'cmd': 'git\\x20X', workdir: load('dir')})",
                'const verb = "X"; const cmd = `git ${verb}`; await tools.exec_command({cmd})',
                'await tools.exec_command({cmd: "ls", cmd: ("git " + "X")})',
                'await tools.exec_command({cmd: "git \\\nX"})',
            )
        ),
    ],
)
def test_a_call_in_a_script_is_judged_as_it_would_be_alone(template, forbidden, allowed):
    assert check(template.replace("X", forbidden)).certain
    assert check(template.replace("X", allowed)) is None


@pytest.mark.parametrize(
    "script",
    [
        'text("tools.delete_mail({id: 7})") // tools.delete_mail()',
        'await tools.apply_patch("*** Begin Patch\\n+eval(tools)\\n")',
        'text(ALL_TOOLS.filter(tool => tool.name.includes("mail")), Object.keys(tools), typeof tools.delete_mail)',
        "const r = await tools.list(); text(r.tools); await tools.write_stdin({session_id: r.id, ...more})",
        "ls -la | no JavaScript",
    ],
)
def test_a_script_that_cannot_break_a_guard_passes(script):
    assert check(script) is None


@pytest.mark.parametrize(
    "script",
    [
        "await tools[ALL_TOOLS[0].name]()",
        "const {read_mail} = tools",
        "const t = tools; await t.read_mail()",
        "await globalThis.tools.read_mail()",
        'eval(load("code"))',
        "await tools.read_mail({id: 7",
        "await t\\u006fols.read_mail()",
        "await tools.exec_command(options)",
        'await tools.exec_command({cmd: "ls", ...options})',
        "await tools.exec_command({cmd: `git ${verb}`})",
        'let cmd = "ls"; cmd += more; await tools.exec_command({cmd})',
        'const cmd = "ls"; all.map(cmd => tools.exec_command({cmd}))',
        'const cmd = "ls"; for (const {cmd} of all) await tools.exec_command({cmd})',
        'const options = {cmd: "ls"}; options.cmd = other; await tools.exec_command(options)',
        "const run = tools.exec_command",
        pytest.param("await tools.exec_command({cmd: " + "(" * 5000 + "'ls'" + ")" * 5000 + "})", id="deep"),
        pytest.param("tools.read_mail();" * 600, id="many"),
    ],
)
def test_a_script_that_cannot_be_read_is_sent_back_to_be_written_plainly(script):
    found = check(script)
    assert not found.certain and "plainly" in found.cause


def test_a_bare_script_is_read_too_and_another_tools_input_is_no_script():
    script = "await tools.delete_mail({id: 7})"
    assert violation(Call("1", "functions.exec", script), PINS).tool == "delete_mail"
    assert violation(Call("1", "write", json.dumps({"input": script})), PINS) is None


values = st.recursive(
    st.text() | st.integers(-(10**9), 10**9) | st.sampled_from([1.5, True, False, None]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abé ", max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(values, st.booleans())
def test_literal_arguments_are_read_exactly(value, escaped):
    (call,) = calls_in(f"await tools.save({{value: {json.dumps(value, ensure_ascii=escaped)}}})")
    assert call == ("save", {"value": value}, frozenset())
