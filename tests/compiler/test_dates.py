from datetime import date

import pytest

from pinfold.compiler.retrieval.dates import UNCLEAR_DAY, date_given, day_given, periods_asked

DAY = date(2024, 3, 15)  # a Friday


@pytest.mark.parametrize(
    "text",
    [
        "[2024/03/15 (Fri) 09:30] Hello",
        "(Chat of 2024-03-15)\nHello",
        "[Sent: Friday, 15th March 2024] Hello",
        "March 15, 2024: Hello",
        "15.03.2024 - Hello",
        "03/15/2024 - Hello",
        "Hello! Today is 2024-03-15.",
        "今天是2024年3月15日。",
    ],
)
def test_a_message_gives_its_date(text):
    assert day_given(text) == DAY.toordinal()


def test_a_date_that_is_only_mentioned_is_not_the_messages():
    assert date_given("I was born on 2001-03-15.") is None


@pytest.mark.parametrize("written", ["03/04/2024", "2024-13-45", "2024-00-00"])
def test_an_ambiguous_or_impossible_date_is_shown_as_written_but_names_no_day(written):
    assert (date_given(f"[{written}] Hello"), day_given(f"[{written}] Hello")) == (written, UNCLEAR_DAY)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("yesterday", date(2024, 3, 14)),
        ("two weeks ago", date(2024, 3, 1)),
        ("last Friday", date(2024, 3, 8)),
        ("last weekend", date(2024, 3, 9)),
        ("in December", date(2023, 12, 20)),
    ],
)
def test_a_question_names_its_days(words, meant):
    periods = periods_asked(f"What did I cook {words}?", DAY.toordinal())
    assert periods
    assert all(first <= meant.toordinal() <= last < DAY.toordinal() + 2 for first, last in periods)
