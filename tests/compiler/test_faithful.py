import random

import pytest

from pinfold.compiler.analysis.summary_check import Source, check_summary, unsupported

SOURCE = (
    "$ pytest /srv/shop/tests/test_cart.py\n\x1b[31mFAILED\x1b[0m test_total - parse_date raised ValueError\n"
    'Refund of $1,204.50 for ticket OPS-4417 took 30 seconds and 123ms; seal QXZV; {"log": "a\\nretry_count"}\n'
    "Mailed ops@example.com about https://example.com/a/b in release 2.14.1, 7.00 each. def load(x)"
)


@pytest.mark.parametrize(
    "summary",
    [
        "The test `test_total` in tests/test_cart.py FAILED, since parse_date() raised ValueError.",
        "1. Refunded 1204.50 (that is, $1,204.50).\n2. Closed OPS-4417, e.g. in m12, m3-m9 and m4:10-20.",
        "It took 30s, a 30-second wait, then 123 ms and/or a well-known parse_date-based retry_count.",
        "Seal QXZV, in JSON. Wrote to ops@example.com on https://example.com/a/b about 2.14.1, at 7 each.",
        "## Open Questions\nIt is all UNCOMMITTED, I think. Run `pytest quietly`.",
        "运行了test_total，退款1204.50。",
        "",
    ],
)
def test_a_faithful_summary_passes(summary):
    assert unsupported(summary, SOURCE) == []


@pytest.mark.parametrize(
    "invention",
    [
        *("OPS-4418", "OPS-441", "1204.55", "204", "124", "2.14", "31s", "parse_time", "parse_dat", "TypeError"),
        *("QXZW", "tests/test_shop.py", "/srv/tests/test_cart.py", "/etc", "cart.py", "dev@example.com"),
        "https://example.com/a/c",
    ],
)
def test_an_invented_identifier_number_or_path_is_named(invention):
    assert unsupported(f"After test_total came {invention}, and no more.", SOURCE) == [invention]


def test_a_plain_word_is_an_identifier_once_it_is_written_as_code():
    assert unsupported("We save with `load`, load(), `store` and flush().", SOURCE) == ["store", "flush"]


def test_copied_lines_always_pass_and_a_changed_code_never_does():
    rng = random.Random(3)
    for _ in range(200):
        codes = [f"{rng.choice(['AB', 'key_', 'a/b/', 'v'])}{n}" for n in rng.sample(range(10, 5000), 7)]
        lines = [f"set {code}{rng.choice(['.', ',', '', ' ok'])}" for code in codes]
        source, kept = "\n".join(lines[1:]), "\n".join(rng.sample(lines[1:], 3))
        assert unsupported(kept, source) == []
        assert unsupported(f"{kept}\n{lines[0]}", source) == [codes[0]]


def test_only_the_missing_terms_are_marked_and_their_sentences_are_numbered():
    summary = "## State\n- Closed OPS-4417. Refunded $1,904.50 in tests/test_shop.py.\n2. `a. b` is odd! Ask for Marta."
    checked = check_summary(summary, SOURCE + " a. b")
    marked = summary
    for invention in ("1,904.50", "tests/test_shop.py", "Marta"):
        marked = marked.replace(invention, "(unverified)")
    assert checked == (marked, 5, (3, 5))


@pytest.mark.parametrize(
    "summary",
    [
        "Days 1-3 are read, and nothing was late on day 2 or day-3. That makes 46 people, in 7 vans, x2.",
        "Mails e101-e104 (e101-104) came from 8:45-17:30 on Fri 19 June. Seal ZX100 is VOID; ask Invoices.",
        "On D2 it was -9.2C for 2x45min, at 2237EUR. Filed e101,104. The version must be `1.3.0rc2`.",
    ],
)
def test_counts_ranges_and_short_forms_are_the_writers_own(summary):
    source = "Day 1\nDay 2\nDay 3\n08:45 e101 seal ZX100 cut\n17:30 e104 invoice for Friday 19 June"
    source += "\nprobe reads -9.2 C, two spells of 45 minutes, 2237 EUR\nSet 1.3.0rc1. No: it has to be rc2."
    assert unsupported(summary, source) == []
    assert unsupported(f"{summary} Then came e101-e109, 9:45 and 1.3.0rc3.", source) == [
        "e101-e109",
        "9:45",
        "1.3.0rc3",
    ]


def test_a_short_member_of_a_declared_class_is_not_taken_for_a_missing_file():
    source = Source(
        "class Cart:\n    def add(self): ...\nclass _Line:\n    def __iter__(self): ...\nSee Invoice, in go."
    )
    assert not source.lacks("It calls Cart.add and then _Line.__iter__().")
    assert [term.text for term in source.lacks("It is in Cart.drop and Invoice.go.")] == ["Cart.drop", "Invoice.go"]
