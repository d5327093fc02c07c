"""The models and runs that the tests of checkpoints share."""

import torch
from torch import nn

import ftrain
from ftrain import make_train_step, optim, tree

from ..cases import assert_identical


class Net(nn.Module):
    """With dropout, buffers, a tied weight, a frozen leaf and one that no loss reaches."""

    def __init__(self, width=4):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, width)
        self.head.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return self.head(self.last(nn.functional.dropout(self.norm(self.first(x)).tanh(), 0.25, self.training)))


def fit(model, x):
    return (model(x).float() - x[:, :1]).square().mean()


def batch(k):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(k))


def run(step, state, steps):
    for k in steps:
        state, _ = step(state, batch(k))
    return state


def started(spec=None, model=None, steps=2, **options):
    """A step, and a state in the middle of a run."""
    step = make_train_step(fit, spec or optim.adam(0.01), **options)
    return step, run(step, step.init(model or Net(), seed=1), range(steps))


def squares(params, _=None):
    return sum(leaf.abs().square().sum() for leaf in tree.leaves(params) if leaf.dtype != torch.bool)


def assert_same_state(a, b):
    assert tree.paths(a) == tree.paths(b)
    assert tree.structure(a.opt_state) == tree.structure(b.opt_state)  # which has from_torch's Python values
    assert_identical(a, b)


def assert_resumes(path, make_step, make_params, before=3, after=3):
    """A new step and new parameters go on from a checkpoint as the first ones do. Gives the state that was saved."""
    step = make_step()
    state = run(step, step.init(make_params(), seed=2**62 + 1), range(before))
    ftrain.save(path, state)
    saved = state.replace()
    expected = run(step, state, range(before, before + after))
    assert not all(map(torch.equal, tree.leaves(saved.params), tree.leaves(expected.params)))
    step = make_step()
    loaded = ftrain.load(path, like=step.init(make_params(), seed=5))
    assert_same_state(run(step, loaded, range(before, before + after)), expected)
    return saved
