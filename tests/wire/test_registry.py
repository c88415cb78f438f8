"""Each API is described once, by its record. Code outside its package asks the record, never for the name."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest

import pinfold
from pinfold.api.proxy.formats import FORMATS
from pinfold.protect.verify import read, reader_of
from pinfold.wire.api import ApiName
from pinfold.wire.registry import APIS

SOURCE = Path(pinfold.__file__).parent
RECORDS = {f"{name.upper()}_API": name for name in APIS}


def named(node):
    """The APIs that an expression stands for, by their names or their records. Empty if it holds anything else."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        each = list(map(named, node.elts))
        return set().union(*each) if all(each) else set()
    if isinstance(node, ast.Constant):
        return {node.value} & APIS.keys()
    return {RECORDS[word] for word in [ast.unparse(node).removesuffix(".name").rpartition(".")[2]] if word in RECORDS}


def comparisons(code):
    """The line and the API of each. As `messages` is also a field, it counts only beside a word for an API."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare):
            apis, about = set().union(*map(named, [node.left, *node.comparators])), node
        elif isinstance(node, ast.Match):
            values = (part for case in node.cases for part in ast.walk(case.pattern) if type(part) is ast.MatchValue)
            apis, about = set().union(*(named(part.value) for part in values)), node.subject
        else:
            continue
        if apis and (apis != {"messages"} or re.search("api|wire", ast.unparse(about), re.I)):
            yield from ((node.lineno, api) for api in sorted(apis))


def test_no_api_is_compared_by_name_outside_its_own_package():
    strays = [
        f"{path.relative_to(SOURCE)}:{line} {api}"
        for path in sorted(SOURCE.rglob("*.py"))
        for line, api in comparisons(path.read_text(encoding="utf-8"))
        if path.parent != SOURCE / "wire" / api
    ]
    assert strays == []


@pytest.mark.parametrize(
    ("code", "apis"),
    [
        ('kind == "chat"', ["chat"]),
        ('"messages" != turn["wire"]', ["messages"]),
        ('kind in ("messages", "responses")', ["messages", "responses"]),
        ("model.api is upstream.MESSAGES_API", ["messages"]),
        ("kind == CHAT_API.name", ["chat"]),
        ('match kind:\n case "chat" | "responses": pass', ["chat", "responses"]),
        ('"messages" in body', []),
        ('name not in ("messages", "tools")', []),
        ("model.api is client.api", []),
    ],
)
def test_the_scan_finds_a_comparison_however_it_is_spelt(code, apis):
    assert [api for _, api in comparisons(code)] == apis


def test_every_api_has_a_record_a_client_format_and_a_reader_in_the_verifier():
    assert set(get_args(ApiName)) == APIS.keys() == {kind.api.name for kind in FORMATS}
    for name, api in APIS.items():
        reader = reader_of(name)
        body = b'{"%s": [{"role": "user", "content": "Hi."}]}' % reader.history_field.encode()
        assert read(name, body).messages == [("user", "Hi.")] and reader.is_stored_form == api.is_stored_form
