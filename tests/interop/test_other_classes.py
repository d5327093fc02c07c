"""An optimizer that ftrain has no rule for goes on as itself, with its state, or is refused."""

import pytest
import torch
from torch import nn
from torch import optim as T

import ftrain
from ftrain import make_train_step, optim, schedules

from .runs import Net, Run, advance, assert_round_trip, assert_same_weights, loss_at


class Scattered(T.Optimizer):
    """It keeps something by parameter, in its group and in an attribute, and renames one of its arguments."""

    def __init__(self, params, lr=0.1, squash=torch.tanh, memory=0.5):
        super().__init__(params, {"lr": lr})
        self.squash, self._kept, self.total = squash, memory, torch.zeros((), dtype=torch.float64)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in (param for param in group["params"] if param.grad is not None):
                self.total += param.grad.abs().mean()
                trace = self.state[param].setdefault("trace", torch.zeros_like(param))
                trace.mul_(self._kept).add_(self.squash(param.grad))
                param.sub_(group["lr"] * trace / (self.total + group["step"]).sqrt())


class Doubled(T.Adam):
    def __init__(self, params, **kwargs):
        super().__init__(params, **kwargs)

    def step(self):
        super().step()
        super().step()


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def lbfgs(params):
    return T.LBFGS(params, 0.3, max_iter=2, history_size=3)


def regression(model, k):
    x = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (model(x).tanh() - x[:, :2].sin()).square().mean()


def linear():
    return nn.Linear(4, 2).double()


def test_state_is_found_wherever_it_is_kept():
    assert_round_trip(lambda model: Scattered(model.parameters(), 0.2, torch.atan, 0.9))


def test_a_subclass_runs_its_own_step():
    state = assert_round_trip(lambda model: Doubled(model.parameters(), lr=0.01, betas=(0.5, 0.9)), steps=5)
    assert state.opt_state["default"]["step_"]["first.weight"] == 24


def test_lbfgs_keeps_its_history():
    assert_round_trip(lambda model: lbfgs(model.parameters()), linear, regression, before=2, steps=2)


def test_a_schedule_free_optimizer_must_hold_the_weights_that_it_trains():
    schedulefree = pytest.importorskip("schedulefree")

    def make(model):
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.02, warmup_steps=4)
        optimizer.train()
        return optimizer

    assert_round_trip(make, linear, regression, before=2, steps=3)
    run = Run(make, linear, regression).train(range(2))
    run.optimizer.eval()
    with pytest.raises(ValueError, match=r"optimizer\.train\(\) first"):
        run.imported()


def test_a_schedule_replaces_the_scheduler_of_another_class():
    run = Run(lambda model: Scattered(model.parameters()))
    scheduler = T.lr_scheduler.CosineAnnealingWarmRestarts(run.optimizer, 4)
    step, state = run.train(range(3), scheduler).imported(hyper={"lr": schedules.cosine_restarts(0.1, 0.0, 4)})
    assert_same_weights(advance(step, state, range(3, 9)), run.train(range(3, 9), scheduler).model)


def test_a_state_over_all_parameters_needs_them_all_and_in_order():
    run = Run(lambda model: lbfgs(model.parameters()), linear, regression).train(range(2))
    backwards = lbfgs([run.model.bias, run.model.weight])
    with pytest.raises(ValueError, match=r"LBFGS .* in another order"):
        ftrain.export_torch(run.imported()[1], backwards)
    with pytest.raises(ValueError, match=r"LBFGS .* in another order"):
        ftrain.import_torch(run.model, backwards)
    run.model.bias.requires_grad_(False)
    with pytest.raises(ValueError, match="some of them are frozen"):
        run.imported()


def test_what_cannot_be_built_again_is_refused():
    class Demanding(Scattered):
        def __init__(self, params, budget):
            super().__init__(params, 1 / budget)

    class Hiding(Scattered):
        def __init__(self, params, power=1):
            super().__init__(params, squash=lambda grad: grad**power)

    class Wrapper(Scattered):
        def __init__(self, inner):
            super().__init__(inner.param_groups)
            self.inner = inner

    model = Net()
    with pytest.raises(ValueError, match=r"Demanding .* can't be built again .*'budget'.* Start it anew"):
        ftrain.import_torch(model, Demanding(model.parameters(), 3))
    with pytest.raises(ValueError, match="its function 'squash'"):
        ftrain.import_torch(model, Hiding(model.parameters(), 3))
    with pytest.raises(TypeError, match="Wrapper wraps another optimizer, its attribute 'inner'"):
        ftrain.import_torch(model, Wrapper(T.SGD(model.parameters())))
    with pytest.raises(ValueError, match="several parameter groups"):
        ftrain.import_torch(model, Scattered([{"params": [param]} for param in trainable(model)]))
    with pytest.raises(ValueError, match="Unknown hyperparameter 'betas'"):
        ftrain.import_torch(model, Scattered(model.parameters()), hyper={"betas": (0.5, 0.5)})


def test_export_needs_the_same_class_on_the_same_leaves():
    model = Net().double()

    def export(spec, optimizer):
        step = make_train_step(loss_at, spec)
        ftrain.export_torch(advance(step, step.init(model), range(1)), optimizer)

    with pytest.raises(ValueError, match="the state of adam, not of Doubled"):
        export(optim.adam(), Doubled(model.parameters()))
    with pytest.raises(ValueError, match="other leaves than Scattered"):
        export(optim.from_torch(Scattered), Scattered(model.first.parameters()))
    with pytest.raises(ValueError, match=r"keeps 'ema\.average'"):
        export(optim.ema(optim.from_torch(Scattered), 0.9), Scattered(model.parameters()))
