"""What a step costs the host, beside a plain loop. A model this narrow is all Python, as a real one is on a fast GPU.

Names on the command line select tables: `mlp`, `gpt2`, `lora` and `losses`.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ftrain import Policy, optim

from .loops import CLIPPED_ADAMW, Runner, ftrain_loop, torch_loop
from .measure import race, show, show_machine
from .models import MLP_SIZES, classification_loss, mlp


def compare(title: str, runners: Mapping[str, Runner], calls: int, rounds: int = 21) -> None:
    """The first runner is the baseline."""
    times = race(runners, rounds, calls)
    baseline = next(iter(times.values()))
    show(
        title, ("step", "us", "speed"), [(name, f"{1e6 * t:.0f}", f"{baseline / t:.2f}x") for name, t in times.items()]
    )


def against_a_plain_loop(
    make_model: Callable[[], nn.Module], loss: Callable[..., Tensor], *batch: Tensor, half: torch.dtype | None = None
) -> dict[str, Runner]:
    model, precision = make_model(), Policy(half, emulate=False) if half else "fp32"
    forward = torch.autocast("cpu", half)(loss) if half else loss
    runners = {"torch, clip and fused AdamW": torch_loop(lambda: forward(model, *batch), model, clip=True)}
    for name, options in {"default": {}, "donated": {"donate": True}}.items():
        loop = ftrain_loop(loss, CLIPPED_ADAMW, make_model(), *batch, precision=precision, **options)
        runners[f"ftrain, {name}"] = loop
    return runners


def language_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def narrow_gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=12, n_head=2, bos_token_id=0, eos_token_id=0))


def narrow_llama_with_lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, **sizes))
    return get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def small_mlp() -> None:
    x, y = torch.randn(64, MLP_SIZES[0]), torch.randint(MLP_SIZES[-1], (64,))
    compare("A 4-layer MLP, batch 64", against_a_plain_loop(mlp, classification_loss, x, y), calls=50)


def gpt2() -> None:
    for half in (None, torch.bfloat16):
        runners = against_a_plain_loop(narrow_gpt2, language_loss, torch.randint(64, (1, 8)), half=half)
        compare(f"GPT-2 with 12 layers of width 16, on 8 tokens, in {half or torch.float32}", runners, calls=5)


def lora() -> None:
    runners = against_a_plain_loop(narrow_llama_with_lora, language_loss, torch.randint(64, (1, 8)))
    compare("LoRA on a Llama with 32 layers of width 16, on 8 tokens", runners, calls=2)


def many_losses() -> None:
    def loop(count: int) -> Runner:
        names = [f"net{k}" for k in range(count)]
        losses = {name: lambda nets, x, name=name: nets[name](x).square().mean() for name in names}
        spec = optim.partition({name: (f"{name}.*", CLIPPED_ADAMW) for name in names})
        nets = {name: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)) for name in names}
        return ftrain_loop(losses, spec, nets, torch.randn(16, 8))

    times = race({str(count): loop(count) for count in (4, 40)}, rounds=15, calls=5)
    rows = [(name, f"{1e3 * t:.2f}", f"{t / times['4']:.1f}x") for name, t in times.items()]
    show("A dict of losses, each with a small network of its own", ("losses", "ms", "time"), rows)


if __name__ == "__main__":
    show_machine()
    for name, table in {"mlp": small_mlp, "gpt2": gpt2, "lora": lora, "losses": many_losses}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            table()
