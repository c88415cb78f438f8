"""The GRPO update on a LoRA adapter. The one module of the lab that imports torch."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import msgspec
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, is_bf16_available, set_seed
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from pinfold.lab.train_model.snapshots import Pass, SnapshotRecord, passes

CLIP = 0.2
MAX_GRADIENT = 1.0

Progress = Callable[[str, int, int], None]
"""Takes the stage's name, then what is done of how much."""


@dataclass(frozen=True)
class Recipe:
    """All that decides the result of each step. A checkpoint is only resumed under the same one."""

    model: str
    adapter: str | None = None
    """The adapter that the snapshots were sampled with, if any. Training goes on from it."""
    chat_template: str | None = None
    rank: int = 16
    learning_rate: float = 1e-5
    batch: int = 16
    kl: float = 0.001
    seed: int = 0


class Moved(NamedTuple):
    """A snapshot's mean log-probability per sampled token, before and after training."""

    advantage: float
    before: float
    after: float


class UpdateReport(NamedTuple):
    steps: int
    resumed_at: int
    snapshots: list[Moved]
    gap: float | None
    """The mean distance from the backend's log-probabilities. A large one means another model or template."""


def objective(new: Any, old: Any, reference: Any, advantage: float, kl: float) -> Any:
    """The loss of each token, from its log-probability now, when it was sampled, and under the base model."""
    ratio = torch.exp(new - old)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return kl * (torch.exp(reference - new) - (reference - new) - 1) - gain


def train(
    records: Sequence[SnapshotRecord],
    recipe: Recipe,
    out: Path,
    *,
    epochs: int = 1,
    save_every: int = 10,
    progress: Progress,
) -> UpdateReport | None:
    """Leaves the adapter in `out`, going on from a checkpoint if `out` holds one. Only the main process reports."""
    if not any(record.advantage for record in records):
        raise ValueError("no snapshot has an advantage, so there is nothing to learn: sample until rewards are mixed")
    checkpoints = Checkpoints(out, {**asdict(recipe), "snapshots": _digest(records)})
    batches = _batches(len(records), recipe, epochs)
    if (first := checkpoints.step) > len(batches):
        raise ValueError(f"{out} is at step {first}, past the {len(batches)} steps that were asked for")
    trainer = AdapterTrainer(records, recipe, progress)
    checkpoints.load(trainer.accelerator)
    for step in range(first, len(batches)):
        set_seed(recipe.seed + step)  # dropout, in a model that has any, must not depend on where a run was resumed
        trainer.step(batches[step])
        if (step + 1) % save_every == 0 or step + 1 == len(batches):
            checkpoints.save(trainer.accelerator, step + 1)
        progress("Training", step + 1, len(batches))
    if trainer.accelerator.is_main_process:
        trainer.policy.save_pretrained(out, save_embedding_layers=False)
    report = UpdateReport(len(batches), first, trainer.moved(), trainer.gap())
    main = trainer.accelerator.is_main_process
    trainer.accelerator.end_training()
    return report if main else None


def base_dtype(accelerator: Any) -> Any:
    """bf16 halves the frozen model's memory, but is slow on most CPUs. PEFT keeps the adapter in fp32 either way."""
    device_has_bf16 = accelerator.device.type != "cpu" and is_bf16_available()
    return torch.bfloat16 if device_has_bf16 or accelerator.mixed_precision == "bf16" else torch.float32


def _digest(records: Sequence[SnapshotRecord]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(msgspec.json.encode(record))
    return digest.hexdigest()


def _batches(count: int, recipe: Recipe, epochs: int) -> list[list[int]]:
    rng = Random(recipe.seed)
    orders = [rng.sample(range(count), count) for _ in range(epochs)]
    return [order[start : start + recipe.batch] for order in orders for start in range(0, count, recipe.batch)]


class AdapterTrainer:
    def __init__(self, records: Sequence[SnapshotRecord], recipe: Recipe, progress: Progress) -> None:
        self.records, self.recipe, self.progress = records, recipe, progress
        self.accelerator = Accelerator()
        tokenizer = AutoTokenizer.from_pretrained(recipe.model)
        tokenizer.chat_template = recipe.chat_template or tokenizer.chat_template
        self.passes = [passes(record, tokenizer) for record in records]
        self.policy = self._load()
        optimizer = torch.optim.AdamW(
            [weight for weight in self.policy.parameters() if weight.requires_grad],
            lr=recipe.learning_rate,
            weight_decay=0.0,
        )
        self.model, self.optimizer = self.accelerator.prepare(self.policy, optimizer)
        self.accelerator.register_save_state_pre_hook(self._save_adapter)
        self.accelerator.register_load_state_pre_hook(self._load_adapter)
        # Scored again rather than taken from the backend, whose kernels or quantisation would bias every ratio.
        self.old = self.reference = self._score("Scoring")
        if recipe.adapter:
            with self.policy.disable_adapter():
                self.reference = self._score("Scoring the base model")

    def _load(self) -> Any:
        # On a GPU, transformers would fetch kernels from the hub, and fail offline. Some architectures fetch theirs
        # whatever `use_kernels` says, so only this variable stops them all.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
        base = AutoModelForCausalLM.from_pretrained(self.recipe.model, dtype=base_dtype(self.accelerator))
        base.activation_checkpointing_enable({"use_reentrant": False})  # prompts here fill the window
        set_seed(self.recipe.seed)
        if self.recipe.adapter:
            return PeftModel.from_pretrained(base, self.recipe.adapter, is_trainable=True)
        rank = self.recipe.rank
        return get_peft_model(
            base, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        )

    def _logprobs(self, model: Any, one: Pass) -> Any:
        ids = torch.tensor(one.ids, device=self.accelerator.device)
        targets = torch.tensor(one.targets, device=self.accelerator.device)
        logits = model(input_ids=ids[None], logits_to_keep=targets - 1, use_cache=False).logits[0]
        if len(logits) != len(targets):
            raise ValueError(f"{self.recipe.model} cannot be trained here: its architecture ignores logits_to_keep")
        return -torch.nn.functional.cross_entropy(logits.float(), ids[targets], reduction="none")

    def _score(self, stage: str) -> list[list[list[float]]]:
        """The log-probability of each sampled token, by snapshot and pass."""
        self.policy.eval()
        mine = range(self.accelerator.process_index, len(self.passes), self.accelerator.num_processes)
        scored: list[tuple[int, list[list[float]]]] = []
        with torch.no_grad():
            for index in mine:
                scored.append((index, [self._logprobs(self.policy, one).tolist() for one in self.passes[index]]))
                self.progress(stage, len(scored), len(mine))
        return [scores for _, scores in sorted(gather_object(scored))]

    def step(self, batch: Sequence[int]) -> None:
        """Each snapshot weighs the same, however many tokens it has."""
        self.policy.train()
        processes = self.accelerator.num_processes
        work = [(index, part) for index in batch for part in range(len(self.passes[index]))]
        mine = work[self.accelerator.process_index :: processes]
        share = processes / len(batch) if mine else 0.0  # an idle process must still join the exchange of gradients
        for done, (index, part) in enumerate(mine or work[:1], 1):
            with self.accelerator.no_sync(self.model) if done < len(mine) else nullcontext():
                new = self._logprobs(self.model, self.passes[index][part])
                old, reference = (new.new_tensor(scores[index][part]) for scores in (self.old, self.reference))
                loss = objective(new, old, reference, self.records[index].advantage, self.recipe.kl).sum()
                self.accelerator.backward(loss * share / sum(len(one.targets) for one in self.passes[index]))
        self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def moved(self) -> list[Moved]:
        return [
            Moved(record.advantage, *(fmean(value for part in scores for value in part) for scores in both))
            for record, *both in zip(self.records, self.old, self._score("Scoring the result"), strict=True)
        ]

    def gap(self) -> float | None:
        gaps = [
            abs(scores[place] - recorded)
            for parts, scored in zip(self.passes, self.old, strict=True)
            for one, scores in zip(parts, scored, strict=True)
            for place, recorded in one.recorded.items()
        ]
        return fmean(gaps) if gaps else None

    def _save_adapter(self, models: list[Any], weights: list[Any], folder: str) -> None:
        weights.clear()  # or Accelerate would write the frozen base model into every checkpoint
        if self.accelerator.is_main_process:
            self.policy.save_pretrained(folder, save_embedding_layers=False)

    def _load_adapter(self, models: list[Any], folder: str) -> None:
        models.clear()
        set_peft_model_state_dict(self.policy, load_peft_weights(str(folder)))


class Checkpoints:
    """Keeps the newest one. It gets its name only once it is whole, so a run may be killed at any time."""

    def __init__(self, out: Path, run: dict[str, Any]) -> None:
        self.out, self.run = out, run
        self.step = max((int(path.parent.name[11:]) for path in out.glob("checkpoint-*[0-9]/run.json")), default=0)
        if self.step:
            saved = json.loads((self._folder(self.step) / "run.json").read_bytes())
            if changed := [name for name, value in run.items() if saved.get(name) != value]:
                raise ValueError(f"{out} holds a run with different {', '.join(changed)}: choose another folder")
        elif (out / "adapter_config.json").exists():
            raise ValueError(f"{out} already holds an adapter: choose another folder")

    def _folder(self, step: int | str) -> Path:
        return self.out / f"checkpoint-{step}"

    def load(self, accelerator: Any) -> None:
        if self.step:
            accelerator.load_state(str(self._folder(self.step)))

    def save(self, accelerator: Any, step: int) -> None:
        partial = self._folder("partial")
        accelerator.save_state(str(partial))
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            (partial / "run.json").write_text(json.dumps(self.run))
            partial.rename(self._folder(step))
            if self.step:
                shutil.rmtree(self._folder(self.step))
        accelerator.wait_for_everyone()
        self.step = step
