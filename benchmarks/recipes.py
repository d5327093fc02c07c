"""Fine-tuning recipes for Hugging Face models, each written for ftrain and as a plain PyTorch loop.

The benchmark runs them on published weights, and the tests on tiny configurations.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import peft
import torch
import transformers
from torch import Tensor, nn

import ftrain
from ftrain import make_train_step, optim, schedules

Batch: TypeAlias = Mapping[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    loss: Callable[[nn.Module, Batch], Tensor]
    spec: optim.Spec
    optimizer: Callable[[nn.Module], tuple[torch.optim.Optimizer, Any]]
    """The same for the plain loop: an optimizer, and a scheduler or None."""
    clip: float | None = None
    microbatches: int = 1
    generates: bool = False


@dataclass
class Run:
    losses: list[float]
    generated: list[list[list[int]]]
    skips: int = 0


class Classifier(nn.Module):
    """Reads BERT's second-to-last layer. The last layer and the pooler run, but the loss doesn't depend on them."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert, self.head = bert, nn.Linear(bert.config.hidden_size, 2)

    def forward(self, labels: Tensor, **inputs: Tensor) -> transformers.modeling_outputs.SequenceClassifierOutput:
        logits = self.head(self.bert(**inputs, output_hidden_states=True).hidden_states[-2][:, 0])
        return transformers.modeling_outputs.SequenceClassifierOutput(nn.functional.cross_entropy(logits, labels))


def with_checkpointing(gpt2: nn.Module, reentrant: bool = False) -> nn.Module:
    gpt2.config.use_cache = False
    gpt2.activation_checkpointing_enable({"use_reentrant": reentrant})
    return gpt2


def with_lora(gpt2: nn.Module) -> nn.Module:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2, config)


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def targets(batch: Batch) -> Tensor:
    return (batch["labels"] != -100).sum()


def adamw(lr: float) -> Recipe:
    return Recipe(own_loss, optim.adamw(lr), lambda model: (torch.optim.AdamW(model.parameters(), lr), None))


def t5(lr: float, steps: int, warmup: int = 2) -> Recipe:
    """No decay on biases and norms, polynomial decay with warm-up, 8 microbatches, clip 0.1, `generate` in between."""
    rate = schedules.warmup(schedules.polynomial(lr, 1e-7, steps - warmup, 2.0), warmup)
    parts = {
        "plain": (["*bias*", "*layer_norm*"], optim.adamw(rate, weight_decay=0.0)),
        "decayed": (..., optim.adamw(rate, weight_decay=0.1)),
    }

    def optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, Any]:
        plain, decayed = [], []
        for name, param in model.named_parameters():
            (plain if "bias" in name or "layer_norm" in name else decayed).append(param)
        own = torch.optim.AdamW([{"params": plain, "weight_decay": 0.0}, {"params": decayed, "weight_decay": 0.1}], lr)
        return own, transformers.get_polynomial_decay_schedule_with_warmup(own, warmup, steps, 1e-7, 2.0)

    spec = optim.chain(optim.clip_by_global_norm(0.1), optim.partition(parts))
    return Recipe(own_loss, spec, optimizer, clip=0.1, microbatches=8, generates=True)


def generate(model: nn.Module, batch: Batch) -> list[list[int]]:
    inputs = {name: batch[name][:1] for name in ("input_ids", "attention_mask")}
    return model.generate(**inputs, max_new_tokens=4, do_sample=False).tolist()


def in_torch(model: nn.Module, recipe: Recipe, batches: Sequence[Batch]) -> Run:
    """In float32, on whole batches."""
    (optimizer, scheduler), run = recipe.optimizer(model), Run([], [])
    for batch in batches:
        loss = recipe.loss(model.train(), batch)
        loss.backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        run.losses.append(loss.item())
        if recipe.generates:
            run.generated.append(generate(model.eval(), batch))
    return run


def in_ftrain(model: nn.Module, recipe: Recipe, batches: Sequence[Batch], precision: str) -> Run:
    """A batch that overflows is taken again at the lower scale, so that the two loops apply the same updates."""
    scale = ftrain.DynamicScale(2.0**12) if precision == "fp16" else None
    step = make_train_step(
        recipe.loss, recipe.spec, precision, loss_scale=scale, batch_weight=targets, jit=False, donate=True
    )
    state, run = step.init(model.train()), Run([], [])
    ftrain.release(state)
    for batch in batches:
        parts = ftrain.Microbatches.split(batch, recipe.microbatches)
        state, info = step(state, parts)
        while not info.applied:
            if info.skipped_in_a_row > 12 or not info.found_inf:
                raise RuntimeError(f"No update applies in {precision}: {info}")
            run.skips += 1
            state, info = step(state, parts)
        run.losses.append(info.loss.item())
        if recipe.generates:
            with ftrain.bind(state) as bound:
                run.generated.append(generate(bound, batch))
    ftrain.write_back(state)
    return run
