"""Token estimates. They set relative sizes; the gateway scales them by what the served model reports."""

import logging
import threading
from functools import cache

import tiktoken
from cachetools import LRUCache, cached

log = logging.getLogger(__name__)

VOCABULARY = "cl100k_base"  # half the memory of o200k, and the one that LLMLingua needs too
_PIECE = 2048  # tiktoken is slow on very long runs of one character
_MOST_PIECES = 128  # longer text is sampled
_PATIENCE = 1.5  # seconds: enough to read the vocabulary from disk, not to wait for a download


class TokenCounter:
    """Counts with tiktoken once its vocabulary has loaded, and from bytes without it."""

    def __init__(self) -> None:
        self.encoding: tiktoken.Encoding | None = None
        self._loader = threading.Thread(target=self._load, daemon=True)
        self._starting = threading.Lock()
        self._waited = False

    def start(self) -> None:
        """Loading competes with start-up for the interpreter, so it begins afterwards, or at the first count."""
        with self._starting:
            if not self._loader.ident:
                self._loader.start()

    def _load(self) -> None:
        try:
            self.encoding = tiktoken.get_encoding(VOCABULARY)
        except Exception:  # tiktoken lets the errors of its downloader and its cache through
            log.warning("tiktoken's vocabulary is out of reach, so sizes are estimated from bytes.")

    def settle(self, seconds: float = _PATIENCE) -> None:
        """Waits briefly for the vocabulary, once, so that early counts agree with later ones."""
        if not self._waited:
            self.start()
            self._loader.join(seconds)
            self._waited = True

    def wait(self) -> bool:
        """Waits until loading has ended, for figures that must all be counted one way. True if it succeeded."""
        self.start()
        self._loader.join()
        return self.encoding is not None

    def __call__(self, text: str) -> int:
        if not text:
            return 0
        self.settle()
        if self.encoding is None:
            return len(text.encode(errors="replace")) * 2 // 7 + 1
        if len(text) <= _PIECE:
            return len(self.encoding.encode_ordinary(text))
        return _count_long(self.encoding, text)


# An edit's text is counted when it is planned, and again when it is applied. The cache holds hashes only.
@cached(LRUCache(256), key=lambda encoding, text: (encoding.name, hash(text)), lock=threading.Lock())
def _count_long(encoding: tiktoken.Encoding, text: str) -> int:
    stride = max(_PIECE, len(text) // _MOST_PIECES)
    pieces = [text[start : start + _PIECE] for start in range(0, len(text), stride)]
    tokens = sum(len(encoding.encode_ordinary(piece)) for piece in pieces)
    return tokens * len(text) // sum(map(len, pieces))


@cache
def counter() -> TokenCounter:
    return TokenCounter()
