"""On a GPU: the fp16 update, and a whole step of GPT-2 (124M values), beside torch.

It needs only the package's own dependencies. `--smoke` runs the same code on the CPU at a tiny size.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ftrain import DynamicScale, make_train_step, optim

from .measure import race, show
from .models import gpt_shapes, next_token_loss, weights_and_gradients

SCALE, LR = 1024.0, 1e-4
SPEC = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(LR))
SIZES = {
    "cuda": {"width": 768, "layers": 12, "vocabulary": 50304, "context": 1024},
    "cpu": {"width": 64, "layers": 1, "vocabulary": 32, "context": 8},
}
PIPELINE, COPY, AMP = "torch: cast, GradScaler, clip, fused AdamW, cast", "a copy of 30 bytes a value", "torch.amp"

Runner: TypeAlias = Callable[[], Any]
Tensors: TypeAlias = dict[str, Tensor]


class Loop:
    """Calls of a step, each on the state that the last one gave."""

    def __init__(self, loss: Callable[..., Any], params: Any, call: Callable[..., Any], **options: Any) -> None:
        self.step = make_train_step(loss, SPEC, "fp16", loss_scale=DynamicScale(SCALE), **options)
        self.state, self.call, self.calls = self.step.init(params), call, 0

    def __call__(self) -> None:
        self.state, _ = self.call(self.step, self.state)
        self.calls += 1

    def report(self) -> str:
        """A skipped update does less work, so it must not have been timed."""
        assert self.state.opt_state["default"]["count"] == self.calls, "some updates were skipped"
        return repr(self.step).rpartition("update: ")[2]


def torch_update(weights: Tensors, grads: Tensors, compiled: bool) -> Runner:
    """Every buffer is allocated once. The compiled one does less work: it has no overflow check."""
    masters, given = [weight.clone().requires_grad_() for weight in weights.values()], list(grads.values())
    for master in masters:
        master.grad = torch.zeros_like(master)
    wide, device = [master.grad for master in masters], masters[0].device
    matrices = [master.detach() for master in masters if master.ndim > 1]
    halves = [matrix.half() for matrix in matrices]
    by_dtype = [  # with mixed dtypes, one call would be a launch for each leaf
        list(zip(*((target, grad) for target, grad in zip(wide, given) if grad.dtype == dtype)))
        for dtype in (torch.float16, torch.float32)
    ]
    options = {"foreach": True, "capturable": device.type == "cuda"} if compiled else {"fused": True}
    optimizer, scaler = torch.optim.AdamW(masters, LR, **options), torch.amp.GradScaler(device.type, SCALE)
    scaler.scale(torch.ones((), device=device))

    def fused() -> None:
        for targets, sources in by_dtype:
            torch._foreach_copy_(targets, sources)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        torch._foreach_copy_(halves, matrices)

    def traced() -> None:
        unscaled = torch._foreach_div([grad.float() for grad in given], SCALE)
        norm = torch.stack(torch._foreach_norm(unscaled)).norm()
        torch._foreach_copy_(wide, torch._foreach_mul(unscaled, (1 / (norm + 1e-6)).clamp(max=1)))
        optimizer.step()
        torch._foreach_copy_(halves, matrices)

    return torch.compile(traced, backend="inductor" if device.type == "cuda" else "eager") if compiled else fused


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, width: int, layers: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.linear(self.blocks(self.tokens(tokens) + self.positions.weight), self.tokens.weight)


def amp_step(model: nn.Module, tokens: Tensor) -> Runner:
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    scaler = torch.amp.GradScaler(tokens.device.type, SCALE)

    def run() -> None:
        with torch.autocast(tokens.device.type, torch.float16):
            loss = next_token_loss(model, tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return run


def compare(title: str, runners: Mapping[str, Runner], baselines: Mapping[str, str], device: str, burst: int) -> None:
    """As in training, the host runs ahead: it waits for the device only after each burst of calls."""

    def run(runner: Runner) -> None:
        for _ in range(burst):
            runner()
        torch.get_device_module(device).synchronize()

    times = race({name: partial(run, runner) for name, runner in runners.items()}, 5 if device == "cuda" else 1, 1)
    rows = [
        (
            name,
            f"{1e3 * time / burst:.2f}",
            *(f"{time / times[baseline]:.2f}x" for baseline in baselines.values()),
            runner.report() if isinstance(runner := runners[name], Loop) else "",
        )
        for name, time in times.items()
    ]
    show(title, ("", "ms", *(f"time over {name}" for name in baselines), "ftrain's update"), rows)


def updates(device: str, burst: int) -> None:
    on_host = weights_and_gradients(gpt_shapes(**SIZES[device]), SCALE)
    weights, grads = ({name: tensor.to(device) for name, tensor in own.items()} for own in on_host)
    values = sum(weight.numel() for weight in weights.values())
    source = torch.rand(values * 30 // 8, device=device)  # read once and written once
    loop = partial(Loop, lambda params: None, weights, lambda step, state: step.update(state, grads, scale=SCALE))
    runners = {
        "ftrain, donated": loop(donate=True),
        "ftrain, pure": loop(),
        PIPELINE: torch_update(weights, grads, compiled=False),
        "torch.compile: cast, unscale, clip, AdamW, cast": torch_update(weights, grads, compiled=True),
        COPY: partial(torch.empty_like(source).copy_, source),
    }
    title = f"The update: {len(weights)} leaves, {values / 1e6:.1f}M values"
    compare(title, runners, {"the copy": COPY, "torch": PIPELINE}, device, burst)


def steps(device: str, burst: int, batch: int) -> None:
    def model() -> nn.Module:
        torch.manual_seed(0)
        return GPT2(**SIZES[device]).to(device)

    vocabulary, context = SIZES[device]["vocabulary"], SIZES[device]["context"]
    tokens = torch.randint(vocabulary, (batch, context + 1), device=device)
    loop = partial(Loop, next_token_loss, call=lambda step, state: step(state, tokens))
    runners = {"ftrain, donated": loop(model(), donate=True), "ftrain, pure": loop(model())}
    runners[AMP] = amp_step(model(), tokens)
    compare(f"A whole step: {batch} sequences of {context} tokens", runners, {AMP: AMP}, device, burst)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run on the CPU at a tiny size")
    parser.add_argument("--batch", type=int, default=8, help="sequences in the whole step's batch (default: 8)")
    options = parser.parse_args(arguments)
    if not options.smoke and not torch.cuda.is_available():
        parser.error("there is no GPU. --smoke runs the same code on the CPU.")
    device = "cpu" if options.smoke else "cuda"
    print(f"{'A smoke run on the CPU' if options.smoke else torch.cuda.get_device_name()}, torch {torch.__version__}")
    updates(device, 1 if options.smoke else 50)
    steps(device, 1 if options.smoke else 5, options.batch)


if __name__ == "__main__":
    main()
