"""Optimizers that keep their state, or call their closure, in the odd ways that published ones do."""

import torch


class Base(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def reached(self):
        return [param for param in self.param_groups[0]["params"] if param.grad is not None]

    def descend(self, factor):
        for param in self.reached():
            param.data -= factor * self.param_groups[0]["lr"] * param.grad


class CountsInAnAttribute(Base):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        self.param_groups[0]["lr"] *= 0.5
        self.descend(self.calls)


class Wraps(Base):
    def __init__(self, params):
        super().__init__(params)
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.inner.step()


class MeasuresItsFirstWeights(Base):
    def __init__(self, params):
        super().__init__(params)
        self.size = sum(param.abs().sum().item() for param in self.param_groups[0]["params"]) % 1

    def step(self, closure=None):
        self.descend(self.size)


class KeepsViews(Base):
    def __init__(self, params):
        super().__init__(params)
        self.views = [param.data.view(-1) for param in self.param_groups[0]["params"]]

    def step(self, closure=None):
        for view, param in zip(self.views, self.param_groups[0]["params"]):
            view -= 0 if param.grad is None else param.grad.flatten()


class Average:
    def __init__(self):
        self.total, self.count = 0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        return self.total / self.count


class KeepsAHelper(Base):
    def step(self, closure=None):
        for param in self.reached():
            param.grad = self.state[param].setdefault("average", Average()).add(param.grad)
        self.descend(1)


class Midpoint(Base):
    """Steps on the gradient at half a step's distance, and calls its closure in the grad mode `mode`."""

    def __init__(self, params, lr, mode=torch.no_grad):
        super().__init__(params, lr)
        self.mode = mode

    def step(self, closure):
        start = [param.detach().clone() for param in self.reached()]
        self.descend(0.5)
        self.zero_grad()
        with self.mode():
            closure()
        for param, old in zip(self.reached(), start):
            param.data.copy_(old)
        self.descend(1)
