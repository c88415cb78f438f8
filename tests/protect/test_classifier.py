import json
from importlib.resources import files

import pytest

from benchmarks.detection import train
from pinfold.protect.detection import classifier
from pinfold.protect.detection.directives import Force, Sentence


def test_the_shipped_weights_name_only_features_of_the_projects_own_examples():
    shipped = json.loads(files("pinfold.protect.detection").joinpath(classifier.WEIGHTS).read_bytes())["hundredths"]
    own = {name for example in train.own_examples() for name in example.features}
    assert not shipped.keys() - own, "run benchmarks/detection/train.py"


def test_outside_messages_move_the_weights_but_add_no_words(tmp_path):
    own = [*train.in_message("keep it tidy", True) * 2, *train.in_message("it broke", False) * 2]
    path = tmp_path / "typed.jsonl"
    path.write_text('{"text": "keep it quokka", "label": 0}\n' * 3)
    alone, taught = train.fit(own, []), train.fit(own, list(train.read(path)))
    assert alone["w keep"] > 0 > taught["w keep"]
    assert not any("quokka" in name for name in taught)


@pytest.mark.parametrize(("text", "foreign"), [("✓ Exported 3 rows", False), ("bu dosyayı aç", True)])
def test_letters_but_not_symbols_mark_a_sentence_as_foreign(text, foreign):
    assert Sentence(text).foreign is foreign


def test_weights_made_for_other_features_are_refused(monkeypatch):
    monkeypatch.setattr(classifier, "VERSION", classifier.VERSION + 1)
    with pytest.raises(ValueError, match="Train it again"):
        classifier._weights.__wrapped__()


@pytest.mark.parametrize(
    ("rule", "request_"),
    [
        ("Wrap database calls in transactions.", "Wrap that call in a transaction."),
        ("Add docstrings to public classes", "Add a docstring to the Cart class"),
    ],
)
def test_a_convention_outscores_the_one_off_request_that_the_grammar_cannot_tell_from_it(rule, request_):
    assert Sentence(rule).force is Sentence(request_).force is Force.ORDER
    assert classifier.score(Sentence(rule)) > 0 > classifier.score(Sentence(request_))


@pytest.mark.parametrize("text", ["", "...", "ok", "\ud83d", "🙂", "9" * 1200])
def test_text_with_no_words_to_go_by_does_not_score_as_a_rule(text):
    assert classifier.score(Sentence(text)) < 0.5
