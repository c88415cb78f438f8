"""Compresses prose with LLMLingua-2."""

import logging
import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from importlib.util import find_spec
from typing import Any

from pinfold.core.message import clean, quote

log = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# Cuts the words that a classifier rejects out of the original text. What stays is never respelt or reordered.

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


# ----------------------------------------------------------------------------------------------------------------------
# LLMLingua-2, a token classifier that marks the words worth keeping. It is slow, so call it off the request path.

# The library looks for these words in the model's name to learn how tokens join. A folder can have any name.
_FAMILIES = {"bert": "bert-base-multilingual-cased", "xlm-roberta": "xlm-roberta-large"}


class WordCompressor:
    """Cuts words out of prose with a model from the Hugging Face hub or a folder. It loads on first use."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._library: Any = None
        self._failed = False
        self._lock = threading.Lock()  # the tokenizer is not safe to share between threads

    @property
    def available(self) -> bool:
        """Never waits. False without the extra, and from the moment that the weights fail to load."""
        if not self._failed and self._library is None and find_spec("llmlingua") is None:
            self._give_up("the llmlingua extra is not installed")
        return not self._failed

    def compress(self, text: str, rate: float) -> str | None:
        """Blocks. Keeps about `rate` of the prose, and all that `prune` protects. None if it failed or cut nothing."""
        with self._lock:
            if not (0 < rate < 1 and self._ready()):
                return None
            try:
                pruned = prune(text, partial(self._classify, rate=rate))
            except Exception as error:  # its message may quote the conversation, so only its type is logged
                log.warning("LLMLingua failed with %s, so the text stays whole.", type(error).__name__)
                return None
        return pruned if pruned != text else None

    def _ready(self) -> bool:
        if self.available and self._library is None:
            try:
                self._library = _load(self.model)
            except Exception as error:  # the hub, transformers and torch each have errors of their own
                cause = str(error).strip().partition("\n")[0]
                self._give_up(f"{self.model} did not load ({type(error).__name__}: {cause})")
        return not self._failed

    def _give_up(self, cause: str) -> None:
        self._failed = True
        log.warning("Prose will not be compressed: %s.", cause)

    def _classify(self, text: str, rate: float) -> Labels:
        # The library's own output is rebuilt from tokens, which breaks numbers and paths. Only its labels are used.
        result = self._library.compress_prompt_llmlingua2(
            [clean(text)], rate=rate, return_word_label=True, word_sep="\n", label_sep=" "
        )
        pairs = (line.rpartition(" ") for line in result["fn_labeled_original_prompt"].split("\n"))
        return [(word, label == "1") for word, _, label in pairs]


def _load(model: str) -> Any:
    import torch
    from llmlingua import prompt_compressor
    from transformers import AutoConfig
    from transformers.utils import logging as chatter

    chatter.set_verbosity_error()  # the gateway's log is JSON Lines
    chatter.disable_progress_bar()
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    if config.model_type not in _FAMILIES or "ForTokenClassification" not in str(config.architectures):
        raise ValueError("it is not an LLMLingua-2 token classifier")
    # Loading would seed the whole process's random generators with 42, the same in every worker.
    prompt_compressor.seed_everything = lambda seed: None
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))  # the rest serve requests
    library = prompt_compressor.PromptCompressor(
        model,
        device_map="cpu",  # a GPU on this host belongs to the model server
        model_config={"trust_remote_code": False},
        use_llmlingua2=True,
        llmlingua2_config={"max_batch_size": 4, "max_force_token": 0},
    )
    library.model_name = _FAMILIES[config.model_type]
    return library
