import json
import math
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import msgspec
import pytest
from typer.testing import CliRunner

from pinfold.cli.lab.train import command
from pinfold.lab.train_model.snapshots import Sampled, SnapshotRecord, passes

pytestmark = pytest.mark.torch

WORDS = ["?", "<user>", "<assistant>", "<tool>", "<end>", "pick", "red", "blue", "green", "grey", "note", "hmm"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% for c in m.tool_calls or [] %}"
    "{{ c.function.name }} {{ c.function.arguments.key }} {% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


@pytest.fixture(scope="module")
def grpo():
    if not find_spec("peft"):
        pytest.skip("Install the train extra.")
    import torch

    from pinfold.lab.train_model import grpo

    torch.set_num_threads(1)
    return grpo


@pytest.fixture(scope="module")
def tokenizer(grpo):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def recipe(grpo, tokenizer, tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    folder = tmp_path_factory.mktemp("tiny")
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), attention_dropout=0.1, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return grpo.Recipe(str(folder), rank=4, learning_rate=2e-3, batch=2)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def record(completion, sampled, advantage=1.0):
    prompt = [{"role": "user", "content": "pick"}]
    return SnapshotRecord(
        group="g", prompt=prompt, completion=completion, sampled=sampled, reward=0, advantage=advantage
    )


def said(word, advantage):
    return record([{"role": "assistant", "content": word}], [Sampled(0, ids(f"{word} <end>"))], advantage)


RECORDS = [said("red", 1.0), said("blue", -1.0), said("green", 1.0), said("grey", -1.0)]
CALL = {"id": "1", "type": "function", "function": {"name": "note", "arguments": '{"key": "red"}'}}
ROUNDS = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "grey", "tool_call_id": "1"},
    {"role": "assistant", "content": "blue"},
]


def quiet(*_):
    pass


def weights(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def test_only_sampled_tokens_carry_loss(tokenizer):
    (one,) = passes(record(ROUNDS, [Sampled(0), Sampled(2)]), tokenizer)
    assert one.ids == ids("<user> pick <end> <assistant> note red <end> <tool> grey <end> <assistant> blue <end>")
    assert one.targets == [4, 5, 6, 11, 12]


def test_a_reply_that_the_template_rewrites_is_scored_as_sampled_and_shown_as_rewritten(tokenizer):
    first, second = passes(record(ROUNDS, [Sampled(0, ids("hmm note red <end>")), Sampled(2)]), tokenizer)
    assert [first.ids[place] for place in first.targets] == ids("hmm note red <end>")
    assert WORDS.index("hmm") not in second.ids
    assert second.targets == [11, 12]


def test_tokens_of_another_model_are_refused(tokenizer):
    with pytest.raises(ValueError, match="another model's vocabulary"):
        passes(record(ROUNDS, [Sampled(0, [50_000])]), tokenizer)


@pytest.mark.parametrize(("ratio", "advantage", "loss"), [(1.1, 2, -2.2), (2, 2, -2.4), (2, -2, 4), (0.5, -2, 1.6)])
def test_the_objective_clips_gains_but_not_losses(grpo, ratio, advantage, loss):
    import torch

    new, old = torch.tensor(math.log(0.1 * ratio)), torch.tensor(math.log(0.1))
    assert grpo.objective(new, old, new, advantage, kl=5).item() == pytest.approx(loss)
    twice = new + math.log(2)
    assert grpo.objective(new, old, twice, advantage, kl=5).item() == pytest.approx(loss + 5 * (1 - math.log(2)))


def test_the_saved_adapter_prefers_what_had_the_advantage(grpo, recipe, tmp_path):
    import torch
    from peft import AutoPeftModelForCausalLM

    # Without the closing token, which all four share.
    records = [record(one.completion, [Sampled(0, one.sampled[0].token_ids[:1])], one.advantage) for one in RECORDS]
    report = grpo.train(records, recipe, tmp_path, epochs=4, progress=quiet)
    assert [moved.after > moved.before for moved in report.snapshots] == [True, False, True, False]
    logits = AutoPeftModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([ids("<user> pick <end> <assistant>")]))
    served = logits.logits[0, -1].log_softmax(0)[ids("red blue green grey")].tolist()
    assert served == pytest.approx([moved.after for moved in report.snapshots], abs=1e-5)


def test_the_adapter_holds_only_what_vllm_loads(grpo, recipe, tmp_path):
    from safetensors.torch import load_file

    grpo.train(RECORDS, recipe, tmp_path, progress=quiet)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["bias"], config["modules_to_save"], config["use_dora"]) == (4, "none", None, False)
    names = load_file(tmp_path / "adapter_model.safetensors")
    assert len(names) == 2 * 7 * 2
    assert all(name.startswith("base_model.model.model.layers.") and ".lora_" in name for name in names)
    assert not list(tmp_path.glob("*/model*"))


def test_a_resumed_run_matches_an_unbroken_one_and_another_seed_does_not(grpo, recipe, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("Training", 4):
            raise KeyboardInterrupt

    grpo.train(RECORDS, recipe, tmp_path / "whole", epochs=3, progress=quiet)
    with pytest.raises(KeyboardInterrupt):
        grpo.train(RECORDS, recipe, tmp_path / "broken", epochs=3, save_every=3, progress=interrupt)
    assert grpo.train(RECORDS, recipe, tmp_path / "broken", epochs=3, progress=quiet).resumed_at == 3
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] == ["checkpoint-6"]
    grpo.train(RECORDS, replace(recipe, seed=1), tmp_path / "other", epochs=3, progress=quiet)
    assert weights(tmp_path / "other") != weights(tmp_path / "whole")


def test_a_folder_with_another_run_is_left_alone(grpo, recipe, tmp_path):
    grpo.train(RECORDS, recipe, tmp_path, progress=quiet)
    before = weights(tmp_path)
    with pytest.raises(ValueError, match="different kl, snapshots"):
        grpo.train(RECORDS[:2], replace(recipe, kl=1), tmp_path, progress=quiet)
    assert weights(tmp_path) == before


def test_training_goes_on_from_the_adapter_that_sampled(grpo, recipe, tmp_path):
    first = grpo.train(RECORDS, recipe, tmp_path / "1", progress=quiet)
    second = grpo.train(RECORDS, replace(recipe, adapter=str(tmp_path / "1")), tmp_path / "2", progress=quiet)
    assert [moved.before for moved in second.snapshots] == pytest.approx([moved.after for moved in first.snapshots])
    assert weights(tmp_path / "2") != weights(tmp_path / "1")


def test_the_command_doubts_a_model_that_disagrees_with_the_backend(recipe, tmp_path):
    sure = record(RECORDS[0].completion, [Sampled(0, ids("red <end>"), [-0.01, -0.01])])
    (tmp_path / "s.jsonl").write_bytes(msgspec.json.Encoder().encode_lines([sure, *RECORDS]))
    arguments = ["model", str(tmp_path / "s.jsonl"), "--model", recipe.model, "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 0
    assert "Training: 1/1" in result.stderr
    assert "Is this the model and chat template that it served?" in result.stdout


@pytest.mark.parametrize(
    ("device", "has_bf16", "dtype"), [("cuda", True, "bfloat16"), ("cuda", False, "float32"), ("cpu", True, "float32")]
)
def test_the_base_model_is_loaded_in_bf16_where_an_accelerator_has_it(grpo, monkeypatch, device, has_bf16, dtype):
    monkeypatch.setattr(grpo, "is_bf16_available", lambda: has_bf16)
    accelerator = SimpleNamespace(device=grpo.torch.device(device), mixed_precision="no")
    assert grpo.base_dtype(accelerator) == getattr(grpo.torch, dtype)


def test_a_bf16_model_trains_an_fp32_adapter_with_no_kernels_from_the_hub(grpo, recipe, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(grpo, "base_dtype", lambda _: grpo.torch.bfloat16)
    trainer = grpo.AdapterTrainer(RECORDS, recipe, lambda *_: None)
    assert not trainer.policy.get_base_model().use_kernels
    dtypes = {(weight.requires_grad, weight.dtype) for weight in trainer.policy.parameters()}
    assert dtypes == {(True, grpo.torch.float32), (False, grpo.torch.bfloat16)}
    for _ in range(5):
        trainer.step(range(len(RECORDS)))
    assert all((moved.after - moved.before) * moved.advantage > 0 for moved in trainer.moved())
