"""A tiny stand-in for LLMLingua-2's weights. It runs the library's real code and says nothing about quality."""

from importlib.util import find_spec

import pytest

TOKENIZER = "google-bert/bert-base-multilingual-cased"  # the one that the real model uses
FILLER = ["the", "The", "a", "an", "of", "to", "that", "is", "was", "very", "really", "quite", "and", "not", "never"]


def stand_in(folder):
    """Writes a classifier that rates FILLER lowest, and other tokens at random. Returns the folder's name."""
    if find_spec("llmlingua") is None:
        # Not `missing`: CI also runs the suite without torch, on purpose.
        pytest.skip("Install the llmlingua extra.")
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForTokenClassification

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = BertConfig(vocab_size=len(tokenizer), hidden_size=4, num_hidden_layers=0, num_attention_heads=1)
    model = BertForTokenClassification(config)
    worth = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0))
    worth[tokenizer.convert_tokens_to_ids(FILLER)] -= 2
    embeddings, one = model.bert.embeddings, torch.ones_like(worth)
    with torch.no_grad():
        embeddings.position_embeddings.weight.zero_()
        embeddings.token_type_embeddings.weight.zero_()
        embeddings.word_embeddings.weight.copy_(torch.stack([worth, -worth, one, -one], dim=1))
        model.classifier.weight.copy_(torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]]))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
