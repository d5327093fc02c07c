"""When "auto" leaves torch.func and calls the loss again, the second call sees what the first did."""

import random
from collections import OrderedDict, UserDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ftrain import make_train_step, optim

from ..cases import assert_identical


class Frozen(dict):
    def clear(self):
        raise TypeError("frozen")


def count_up(record):
    record.calls += 1
    return record.calls


ARGUMENTS = {
    "torch generator": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g)),
    "numpy generator": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "numpy RandomState": (lambda: np.random.RandomState(1), lambda g: g.rand()),
    "random.Random": (lambda: random.Random(1), lambda g: g.random()),
    "nested generator": (lambda: ({"rng": [random.Random(1)]},), lambda arg: arg[0]["rng"][0].random()),
    "list": (lambda: [1.0, 2.0], list.pop),
    "deque": (lambda: deque([1.0, 2.0]), deque.popleft),
    "set": (lambda: {1.0}, set.pop),
    "dict": (lambda: {"y": 1.0}, lambda d: d.pop("y", 5.0)),
    "dict of tensors": (lambda: {"y": torch.ones(())}, lambda d: d.pop("y", 5.0)),
    "OrderedDict": (lambda: OrderedDict(a=1.0, b=2.0), lambda d: d.popitem(last=False)[1]),
    "defaultdict": (lambda: defaultdict(float, y=1.0), lambda d: d.pop("y", 5.0)),
    "UserDict": (lambda: UserDict(y=1.0), lambda d: d.pop("y", 5.0)),
    "immutable dict": (lambda: Frozen(y=1.0), lambda d: d["y"]),
    "attribute": (lambda: SimpleNamespace(calls=0), count_up),
    "tensor": (lambda: torch.ones(()), lambda t: t.mul_(2)),
}


@pytest.mark.parametrize(("make", "use"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_falling_back_gives_what_autograd_alone_gives(make, use):
    def loss(w, argument):
        value = use(argument) + torch.rand(()) + random.random() + np.random.rand()
        return (w * value).sum(), w.detach().numpy()

    states = []
    for autodiff in ("autograd", "auto"):
        step = make_train_step(loss, optim.sgd(1.0), autodiff=autodiff)
        states.append(step(step.init(torch.zeros(1), seed=0), make())[0])
    assert "autograd, because" in repr(step)
    assert_identical(*states)
