"""Cuts the words that a classifier rejects out of the original text. What stays is never respelt or reordered."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher

from pinfold.core.markers import quote

Labels = Sequence[tuple[str, bool]]
"""The words as the classifier saw them, each with whether to keep it."""
Classify = Callable[[str], Labels]

_PASSAGE = 1500  # pieces in one call, which bounds the cost of lining its answer up with the text

_PIECE = re.compile(r"[^\W_]+|\S")  # as BERT splits text
_VERBATIM = re.compile(
    r"""
      ^[ ]{0,3}(?P<fence>`{3,}+|~{3,}+)(?s:.*?)(?:^[ ]{0,3}(?P=fence)|\Z)  # a code block
    | ^(?:[ ]{4}|\t|[$>|][ ]).*                                           # indented code, a command, a table row
    | \[pinfold:[^\]]*+(?:.*\]|\Z)
    | \(pinned\)
    | ``.{1,400}?`` | `[^`\n]{1,400}` | "[^"\n]{1,400}" | “[^”\n]{1,400}”
    """,
    re.MULTILINE | re.VERBOSE,
)
_NEGATIONS = """
    no not never none nor neither nobody nothing nowhere cannot without hardly barely scarcely rarely seldom
    dont doesnt didnt cant wont isnt arent wasnt werent shouldnt wouldnt couldnt mustnt hasnt havent
    avoid except unless instead rather unable only
    nicht nie niemals nichts kein keine keinen keinem keiner keines ohne weder niet geen nooit zonder
    ne pas jamais aucun aucune rien sans ni non nunca jamás nada nadie ningún ninguna ninguno sin tampoco
    não nem nenhum nenhuma sem mai nessun nessuna nessuno niente senza inte ikke ej aldrig utan uden
    nigdy bez не нет ни никогда нельзя без ні ніколи değil yok không chưa đừng tidak bukan jangan
"""
_NUMBERS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion
    half quarter dozen once twice first second third fourth fifth sixth seventh eighth ninth tenth last minus
"""
_BOUNDS = "more less fewer than most least over under above below before after"
_ALWAYS = frozenset(f"{_NEGATIONS} {_NUMBERS} {_BOUNDS}".split())


def prune(text: str, classify: Classify) -> str:
    """Lines keep their numbers, since only a word and the space after it are ever cut."""
    pieces = list(_prose(text))
    kept, position = [], 0
    for start in range(0, len(pieces), _PASSAGE):
        for index in _rejected([piece[0] for piece in pieces[start : start + _PASSAGE]], classify):
            piece, previous = pieces[start + index], pieces[start + index - 1][0] if start + index else "."
            if _plain(piece, previous):
                kept.append(text[position : piece.start()])
                position = piece.end() + 1
    pruned = "".join(kept) + text[position:]
    # Cutting "a" from "[ a pinfold: ..." would give the text the gateway's voice.
    forged = len(quote(pruned)) - len(pruned) > len(quote(text)) - len(text)
    return text if forged else pruned


def _prose(text: str) -> Iterator[re.Match[str]]:
    """The pieces outside code, quotations and markers. The classifier sees no others."""
    edges = [edge for span in _VERBATIM.finditer(text) for edge in span.span()]
    return (piece for piece in _PIECE.finditer(text) if bisect_right(edges, piece.start()) % 2 == 0)


def _rejected(words: list[str], classify: Classify) -> Iterator[int]:
    """The classifier omits or respells some words. Those match nothing, so they stay."""
    labels = classify(" ".join(words))
    matcher = SequenceMatcher(None, words, [word for word, _ in labels], autojunk=False)
    for ours, theirs, size in matcher.get_matching_blocks():
        yield from (ours + step for step in range(size) if not labels[theirs + step][1])


def _plain(piece: re.Match[str], previous: str) -> bool:
    """Whether it is an ordinary word between spaces: no name, number, unit, negation or part of a path."""
    word, text = piece[0], piece.string
    alone = text[max(piece.start() - 1, 0) : piece.start()] in ("", " ", "\n") and text.startswith(" ", piece.end())
    opens_sentence = previous in ".!?" and word.istitle()
    is_unit = previous[-1].isdigit()
    return (
        alone and word.isalpha() and (word.islower() or opens_sentence) and not is_unit and word.lower() not in _ALWAYS
    )
