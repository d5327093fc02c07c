"""`jit=True` beside torch and JAX. `mlp`, `transformer` or `microbatches` selects one table."""

import sys
import time
from typing import Any

import torch
from torch import Tensor, nn

from ftrain import Microbatches, optim

from .loops import CLIPPED_ADAMW, Runner, ftrain_loop, torch_loop
from .measure import race, show, show_machine
from .models import MLP_SIZES, Transformer, classification_loss, mlp, next_token_loss


def jax_loop(x: Tensor, y: Tensor) -> Runner:
    import jax
    import optax

    layers = [layer for layer in mlp() if isinstance(layer, nn.Linear)]
    params = jax.device_put([(layer.weight.detach().T.numpy(), layer.bias.detach().numpy()) for layer in layers])
    spec = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    state, batch = (params, spec.init(params)), jax.device_put((x.numpy(), y.int().numpy()))

    def loss(params: Any, x: Any, y: Any) -> Any:
        for k, (weight, bias) in enumerate(params):
            x = (jax.nn.relu(x) if k else x) @ weight + bias
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    @jax.jit(donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        updates, opt_state = spec.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    def run() -> None:
        nonlocal state
        state, value = step(state, batch)
        value.block_until_ready()

    return run


def small_mlp() -> None:
    model, x, y = mlp(), torch.randn(64, MLP_SIZES[0]), torch.randint(MLP_SIZES[-1], (64,))
    runners = {"torch, fused AdamW": torch_loop(lambda: classification_loss(model, x, y), model, clip=True)}
    runners["jax.jit and optax, donated"] = jax_loop(x, y)
    for name, options in {
        "jit=True": {"jit": True},
        "jit=True, donated": {"jit": True, "donate": True},
    }.items():
        runners[f"ftrain, {name}"] = ftrain_loop(classification_loss, CLIPPED_ADAMW, mlp(), x, y, **options)
    times = race(runners, rounds=15, calls=100)
    by_torch, by_jax, *_ = times.values()
    rows = [(name, f"{1e6 * t:.0f}", f"{by_torch / t:.2f}x", f"{by_jax / t:.2f}x") for name, t in times.items()]
    show("A 4-layer MLP, batch 64, clip and AdamW", ("step", "us", "vs torch", "vs JAX"), rows)


def transformer() -> None:
    tokens, model = torch.randint(1024, (16, 129)), Transformer()
    compiled = torch.compile(next_token_loss)
    runners = {"torch.compile, fused AdamW": torch_loop(lambda: compiled(model, tokens), model, clip=False)}
    for donate in (False, True):
        loop = ftrain_loop(next_token_loss, optim.adamw(1e-3), Transformer(), tokens, jit=True, donate=donate)
        runners["ftrain, jit=True" + ", donated" * donate] = loop
    times = race(runners, rounds=6, calls=2)
    rows = [(name, f"{1e3 * t:.0f}", f"{next(iter(times.values())) / t:.2f}x") for name, t in times.items()]
    show("A 6-layer transformer, 16 sequences of 128 tokens", ("step", "ms", "speed"), rows)


def microbatches() -> None:
    """For the times to compile, point `TORCHINDUCTOR_CACHE_DIR` at an empty folder."""
    rows = []
    for count, length in ((4, 32), (4, 48), (16, 64)):
        batch = Microbatches(list(torch.randint(1024, (count, 4, length + 1))))
        loops = {
            str(jit): ftrain_loop(next_token_loss, CLIPPED_ADAMW, Transformer(layers=2), batch, jit=jit, donate=True)
            for jit in (True, "auto")
        }
        start = time.perf_counter()
        loops["True"]()
        first = time.perf_counter() - start
        compiled, eager = race(loops, rounds=6, calls=2).values()
        rows.append((count, length, f"{first:.0f}", f"{1e3 * compiled:.0f}", f"{eager / compiled:.2f}x"))
    header = "microbatches", "tokens", "first call, s", "step, ms", "speed against the default step"
    show("A 2-layer transformer, in microbatches of 4 sequences", header, rows)


if __name__ == "__main__":
    show_machine()
    for name, table in {"mlp": small_mlp, "transformer": transformer, "microbatches": microbatches}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            table()
