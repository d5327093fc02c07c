"""Small models of the kinds that torch.func refuses or gets wrong. Each maps (rows, 4) to a tensor."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


class Around(nn.Module):
    """`function(body, x)`, after a first layer."""

    def __init__(self, function, body=None, frozen_first=False):
        super().__init__()
        self.function, self.first, self.body = function, nn.Linear(4, 4), mlp() if body is None else body
        self.first.requires_grad_(not frozen_first)

    def forward(self, x):
        return self.function(self.body, self.first(x))


def checkpointed(reentrant, body=None):
    return Around(partial(checkpoint, use_reentrant=reentrant), body)


def after_frozen_layers(body, x):
    """What PEFT does for a reentrant checkpoint whose input would otherwise need no gradient."""
    return checkpoint(body, x.requires_grad_(), use_reentrant=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def gradient_penalty(body, x):
    return slope(body(x), x).norm(dim=1) - 1


def heat_equation(body, x):
    x = x.detach().requires_grad_()
    first = slope(body(x), x)
    return 4 * (first[:, 0] - slope(first[:, 1], x)[:, 1]) + 1


def jacobian(body, x):
    return 4 * torch.autograd.functional.jacobian(body, x[0], create_graph=True)


def through_numpy(body, x):
    y = body(x)
    return y * torch.from_numpy(abs(y.detach().float().numpy()).clip(0.9, 1.1))


def with_hooks():
    body = mlp()
    body[0].register_full_backward_hook(lambda module, into, out: (-into[0],))
    return Around(lambda body, x: body(x), body)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.bags = nn.Embedding(5, 4, sparse=True), nn.EmbeddingBag(5, 4, sparse=True)

    def forward(self, x):
        tokens = (2 * x).long() % 5
        return self.rows(tokens).mean(1) + self.bags(tokens)


def recurrent(kind, **options):
    return Around(lambda rnn, x: rnn(x.view(-1, 2, 4))[0], kind(4, 3, **options))


def packed(rnn, x):
    return rnn(nn.utils.rnn.pack_padded_sequence(x.view(-1, 2, 4), [3, 2]))[0].data


def cell(body, x):
    return body(x, body(x))[0]


def reparametrized(wrap):
    return nn.Sequential(wrap(nn.Linear(4, 4)), nn.Tanh(), wrap(nn.Linear(4, 2)))


class Reassigning(nn.Module):
    """One buffer is replaced, one is edited in place, and one grows."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        for name, buffer in {"mean": torch.zeros(4), "calls": torch.tensor(0), "seen": torch.zeros(0)}.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        y = self.body(x)
        self.mean = 0.5 * self.mean + 0.5 * y.detach().mean(0)
        self.calls += 1
        self.seen = torch.cat([self.seen, x[0, :1]])
        return (y + self.mean) * self.calls.clamp(max=2)


class Experts(nn.Module):
    """The router turns autocast off, and the results are scattered into a float32 tensor."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 2), nn.ModuleList([mlp(), mlp(), mlp()])

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            gates = self.router(x.float()).softmax(-1)
        out = torch.zeros(x.shape)
        for k, expert in enumerate(self.experts[:2]):
            rows = torch.arange(k, len(x), 2)
            out.index_add_(0, rows, expert(x[rows]) * gates[rows, k, None])
        return out


class MaskToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.body = nn.Parameter(torch.randn(1, 4)), mlp()

    def forward(self, x):
        x = x.float().clone()
        x[torch.arange(len(x)) % 2 == 0] = self.token
        return self.body(x)


def in_float64(body, x):
    return body(x.double()).float()


def flow(layer, x):
    """These have no half-precision kernels, and autocast expects their operand to be a float32 weight."""
    return x @ torch.matrix_exp(layer.weight) + 0.02 * torch.linalg.slogdet(2 * layer.weight).logabsdet


def attention(layer, x):
    return layer(x[None])[..., 0]


def convolution(body, x):
    return F.max_pool1d(body(x.T[None]), 2)


ON_FUNC = {
    "sparse embeddings": Tables,
    "RNN": lambda: recurrent(nn.RNN),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2),
    "LSTM cell": lambda: Around(cell, nn.LSTMCell(4, 4)),
    "spectral norm": lambda: reparametrized(parametrizations.spectral_norm),
    "spectral norm by hook": lambda: reparametrized(nn.utils.spectral_norm),
    "weight norm": lambda: reparametrized(parametrizations.weight_norm),
    "weight norm by hook": lambda: reparametrized(nn.utils.weight_norm),
    "pruning": lambda: reparametrized(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "reassigned buffers": Reassigning,
    "experts": Experts,
    "mask token": MaskToken,
    "float64 part": lambda: Around(in_float64, mlp().double()),
    "linear algebra on a weight": lambda: Around(flow, nn.Linear(4, 4, bias=False)),
    "attention": lambda: Around(attention, nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
    "convolution": lambda: Around(convolution, nn.Sequential(nn.Conv1d(4, 3, 2), nn.Tanh())),
}
ON_AUTOGRAD = {
    "checkpoint": lambda: checkpointed(False),
    "reentrant checkpoint": lambda: checkpointed(True),
    "reentrant checkpoint after frozen layers": lambda: Around(after_frozen_layers, frozen_first=True),
    "checkpoint of BatchNorm": lambda: checkpointed(False, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
    "nested checkpoints": lambda: checkpointed(False, checkpointed(False, Experts())),
    "nested reentrant checkpoints": lambda: checkpointed(True, checkpointed(True, Experts())),
    "checkpoint in a reentrant one": lambda: checkpointed(True, checkpointed(False, Experts())),
    "Function without setup_context": lambda: Around(lambda body, x: body(Reverse.apply(x))),
    "backward hook": with_hooks,
    "gradient penalty": lambda: Around(gradient_penalty),
    "gradient penalty through a checkpoint": lambda: Around(gradient_penalty, checkpointed(False, Experts())),
    "PINN": lambda: Around(heat_equation),
    "functional Jacobian": lambda: Around(jacobian),
    "numpy": lambda: Around(through_numpy),
}
MODELS = ON_FUNC | ON_AUTOGRAD | {"packed sequences": lambda: Around(packed, nn.GRU(4, 3))}
