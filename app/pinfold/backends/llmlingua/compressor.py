"""LLMLingua-2, a token classifier that marks the words worth keeping. It is slow, so call it off the request path."""

import asyncio
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

from pinfold.backends.llmlingua.pruning import Labels, prune
from pinfold.core.message import clean

log = logging.getLogger(__name__)

# The library looks for these words in the model's name to learn how tokens join. A folder can have any name.
_FAMILIES = {"bert": "bert-base-multilingual-cased", "xlm-roberta": "xlm-roberta-large"}


# One thread, so that calls wait in its queue, where they can be cancelled, and occupy none that requests need.
_THREAD = ThreadPoolExecutor(1, "compressor")


async def compress_off_loop(compressor: "Compressor", text: str, rate: float) -> str | None:
    return await asyncio.wrap_future(_THREAD.submit(compressor.compress, text, rate))


class Compressor:
    """`model` is a name on the Hugging Face hub, or a folder. Nothing is imported or read until the first use."""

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
