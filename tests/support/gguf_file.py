"""Converts SmolLM2 from safetensors, the only form that its makers publish at this size, to GGUF. Needs no torch."""

import json
import os

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path


def converted(model):
    """The path of a hub model's GGUF file. It is made once, in the user's cache folder."""
    path = user_cache_path("pinfold-tests", ensure_exists=True) / f"{model.replace('/', '--')}.gguf"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.partial")  # test workers may convert at the same time
        _write(model, partial)
        partial.replace(path)
    return path


def _write(model, path):
    config = _json(model, "config.json")
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, config, _json(model, "tokenizer.json"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in _tensors(hf_hub_download(model, "model.safetensors")):
        if count := heads.get(name.split(".")[-2]):
            # transformers stores each head's rotary pairs as two halves; llama.cpp wants each pair together.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        name = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _json(model, name):
    with open(hf_hub_download(model, name), encoding="utf-8") as file:
        return json.load(file)


def _add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, config, tokenizer):
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path):
    """Read by hand, since the safetensors package cannot give bfloat16 to NumPy."""
    data = np.memmap(path, dtype=np.uint8, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        assert entry["dtype"] == "BF16", f"{name} is {entry['dtype']}"
        first, last = entry["data_offsets"]
        halves = np.asarray(data[start + first : start + last]).view("<u2")
        yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
