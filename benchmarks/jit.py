"""`jit=True`, and the eager step's overhead, beside torch and JAX. `mlp` or `transformer` selects one table."""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ftrain import make_train_step, optim

from .measure import race, show, show_machine
from .models import Transformer, next_token_loss

SIZES = (64, 128, 128, 128, 10)
"""Four layers, with 42k values."""
CLIPPED_ADAMW = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))

Runner = Callable[[], object]


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*[layer for a, b in pairwise(SIZES) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def classification_loss(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def torch_loop(loss: Callable[[], Tensor], model: nn.Module, clip: bool) -> Runner:
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, 1e-3, fused=True)

    def run() -> None:
        loss().backward()
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return run


def ftrain_loop(loss: Any, spec: optim.Spec, model: nn.Module, *batch: Tensor, **options: Any) -> Runner:
    step = make_train_step(loss, spec, **options)
    state = step.init(model)

    def run() -> None:
        nonlocal state
        state, _ = step(state, *batch)

    return run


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


def bare_func(x: Tensor, y: Tensor) -> Runner:
    """The gradient alone, with no update."""
    model = mlp()
    params = {name: param.detach() for name, param in model.named_parameters()}
    loss = lambda params: classification_loss(lambda x: torch.func.functional_call(model, params, x), x, y)  # noqa: E731
    return lambda: torch.func.grad_and_value(loss)(params)


def small_mlp() -> None:
    model, x, y = mlp(), torch.randn(64, SIZES[0]), torch.randint(SIZES[-1], (64,))
    runners = {"torch, fused AdamW": torch_loop(lambda: classification_loss(model, x, y), model, clip=True)}
    runners["jax.jit and optax, donated"] = jax_loop(x, y)
    for name, options in {
        "jit=True": {"jit": True},
        "jit=True, donated": {"jit": True, "donate": True},
        "default": {},
        'jit="update", donated': {"jit": "update", "donate": True},
    }.items():
        runners[f"ftrain, {name}"] = ftrain_loop(classification_loss, CLIPPED_ADAMW, mlp(), x, y, **options)
    step = make_train_step(classification_loss, CLIPPED_ADAMW)
    state = step.init(mlp())
    runners |= {"ftrain, step.grad": lambda: step.grad(state, x, y), "torch.func, gradient alone": bare_func(x, y)}
    times = race(runners, rounds=15, calls=100)
    by_torch, by_jax, *_, bare = times.values()
    rows = [
        (name, f"{1e6 * t:.0f}", f"{by_torch / t:.2f}x", f"{by_jax / t:.2f}x", f"{1e6 * (t - bare):+.0f}")
        for name, t in times.items()
    ]
    show("A 4-layer MLP, batch 64, clip and AdamW", ("step", "us", "vs torch", "vs JAX", "us over torch.func"), rows)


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


if __name__ == "__main__":
    show_machine()
    for name, table in {"mlp": small_mlp, "transformer": transformer}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            table()
