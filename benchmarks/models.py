"""The shapes and models that the benchmarks share."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn

Shapes: TypeAlias = dict[str, tuple[int, ...]]


def gpt_shapes(width: int = 384, layers: int = 12, vocabulary: int = 16384, context: int = 512) -> Shapes:
    """GPT-2's leaves. The defaults give 148 of them, with 27.8M values."""
    shapes: Shapes = {"wte": (vocabulary, width), "wpe": (context, width), "ln_w": (width,), "ln_b": (width,)}
    for i in range(layers):
        for name, rows, columns in (("qkv", 3, 1), ("proj", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            shapes |= {f"h{i}.{name}_w": (rows * width, columns * width), f"h{i}.{name}_b": (rows * width,)}
        shapes |= {f"h{i}.{name}": (width,) for name in ("ln1_w", "ln1_b", "ln2_w", "ln2_b")}
    return shapes


def small_shapes(leaves: int = 500) -> Shapes:
    """Matrices of 32 by 32 with their biases. 500 leaves have 0.26M values."""
    return {f"leaf{i}": (32,) if i % 2 else (32, 32) for i in range(leaves)}


def weights_and_gradients(shapes: Shapes, scale: float) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """float32 weights, and scaled gradients as an fp16 backward pass leaves them: half for the matrices."""
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    grads = {name: 0.01 * scale * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return weights, {name: grad.half() if grad.ndim > 1 else grad for name, grad in grads.items()}


class Transformer(nn.Module):
    """A language model, with 5.3M values at the default sizes."""

    def __init__(self, width: int = 256, vocabulary: int = 1024, context: int = 128, layers: int = 6) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])))


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


MLP_SIZES = (64, 128, 128, 128, 10)
"""Four layers, with 42k values."""


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*[layer for a, b in pairwise(MLP_SIZES) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def classification_loss(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)
