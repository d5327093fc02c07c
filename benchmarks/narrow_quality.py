"""Held-out loss with narrow state beside wide: a small language model from scratch, and a fine-tune of distilgpt2.

The text is Python's language reference, from the standard library. Every tenth topic is held out.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from ftrain import Policy, make_train_step, optim, schedules

from .gpu_runners import GPT2
from .measure import show, show_machine
from .models import next_token_loss

WIDTHS = [(32, 32), (32, 16), (24, 8), (16, 8)]
RULES = {"AdamW": (optim.adamw, 2e-3), "Lion": (partial(optim.lion, betas=(0.8, 0.9)), 5e-4)}
"""With its usual betas, Lion learns little from batches this small, and the seeds' spread would hide any effect."""
CONTEXT = 64


def texts() -> tuple[str, str]:
    """For training and held out. Topics repeat each other's paragraphs, so each paragraph is used once."""
    seen, parts = set(), ([], [])
    for k, name in enumerate(sorted(topics)):
        paragraphs = [text for text in dict.fromkeys(topics[name].split("\n\n")) if text not in seen]
        seen.update(paragraphs)
        parts[k % 10 == 5].extend(paragraphs)
    return "\n\n".join(parts[0]), "\n\n".join(parts[1])


def held_out_loss(
    model: nn.Module,
    loss_fn: Callable[[nn.Module, Tensor], Tensor],
    spec: optim.Spec,
    bits: tuple[int, int],
    batches: Tensor,
    held_out: Tensor,
) -> float:
    policy = Policy(torch.bfloat16, master_bits=bits[0], slot_bits=bits[1])
    step = make_train_step(loss_fn, optim.chain(optim.clip_by_global_norm(1.0), spec), policy, donate=True)
    state = step.init(model)
    for batch in batches:
        state, _ = step(state, batch)
    windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(step.apply(state, loss_fn, part).item() * len(part) for part in windows.split(16)) / len(windows)


def random_windows(tokens: Tensor, steps: int, rows: int) -> Tensor:
    return tokens.unfold(0, CONTEXT + 1, 1)[torch.randint(len(tokens) - CONTEXT, (steps, rows))]


def small_model() -> nn.Module:
    """Initialized as GPT-2 is."""
    model = GPT2(128, 2, 256, CONTEXT)
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return model


def from_scratch(steps: int, seeds: int) -> None:
    train, held_out = (torch.tensor([*text.encode()]) for text in texts())
    title = f"2 layers of width 128 on {len(train):,} bytes, {steps:,} steps of 8 by {CONTEXT}, {seeds} seeds"
    show(title, ("optimizer", "bits", "held-out loss", "range over the seeds", "against wide"), [])
    for name, (rule, lr) in RULES.items():
        means = []
        for bits in WIDTHS:
            losses = []
            for seed in range(seeds):
                torch.manual_seed(seed)
                model, batches = small_model(), random_windows(train, steps, 8)
                spec = rule(schedules.warmup(schedules.cosine(lr, lr / 10, steps), steps // 20), weight_decay=0.1)
                losses.append(held_out_loss(model, next_token_loss, spec, bits, batches, held_out))
            means.append(statistics.mean(losses))
            figures = f"{means[-1]:.4f} | {min(losses):.4f} to {max(losses):.4f} | {means[-1] / means[0] - 1:+.2%}"
            print(f"| {name} | {bits[0]} and {bits[1]} | {figures} |", flush=True)


def fine_tune(steps: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    name, losses = "distilbert/distilgpt2", {}
    train, held_out = (AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0] for text in texts())
    for bits, count in [(WIDTHS[0], 0), *((bits, steps) for bits in WIDTHS)]:
        torch.manual_seed(0)
        model, batches = AutoModelForCausalLM.from_pretrained(name).train(), random_windows(train, count, 2)
        label = f"{bits[0]} and {bits[1]}" if count else "before training"
        losses[label] = held_out_loss(model, loss_fn, optim.adamw(5e-5), bits, batches, held_out[: 64 * CONTEXT + 1])
    rows = [(label, f"{loss:.4f}", f"{loss / losses['32 and 32'] - 1:+.2%}") for label, loss in losses.items()]
    show(f"distilgpt2, {steps} steps of 2 by {CONTEXT} with AdamW", ("bits", "held-out loss", "against wide"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of the model from scratch; 0 leaves it out")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fine-tune", type=int, default=50, help="steps of distilgpt2; 0 leaves it out")
    options = parser.parse_args()
    show_machine()
    if options.steps:
        from_scratch(options.steps, options.seeds)
    if options.fine_tune:
        fine_tune(options.fine_tune)
