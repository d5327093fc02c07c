"""What a conversion would lose is named: schedulers, hooks, strange keys and mismatched optimizers."""

import copy

import pytest
import torch
from torch import optim as T
from torch.optim import lr_scheduler
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim, schedules

from .runs import Net, Run, advance, assert_same_weights, loss_at


def adam(model):
    return T.Adam(model.parameters(), 0.01)


@pytest.mark.parametrize(
    "make", [lambda own: lr_scheduler.StepLR(own, 3), lr_scheduler.ReduceLROnPlateau], ids=["StepLR", "Plateau"]
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_scheduler_is_never_dropped(make, is_saved):
    run = Run(adam)
    scheduler = make(run.optimizer)
    if is_saved:
        scheduler.state_dict()  # Python now keeps its attributes in a dict of their own
    with pytest.raises(ValueError, match=rf"'lr' set by {type(scheduler).__name__}.*hyper={{'lr': 0.01}}"):
        run.imported()
    step, state = run.imported(hyper={"lr": 0.02})
    assert step(state, 0)[1].lr == 0.02


def test_the_suggested_override_leaves_other_groups_alone():
    run = Run(lambda model: {"a": T.Adam(model.late.parameters()), "b": T.Adam(model.never.parameters(), 0.5)})
    lr_scheduler.StepLR(run.optimizer["b"], 3)
    with pytest.raises(ValueError, match=r"hyper=\{'b': \{'lr': 0.5\}\}"):
        run.imported()


def test_a_scheduler_shows_in_a_loaded_state_dict():
    saved, run = Run(adam), Run(adam)
    lr_scheduler.StepLR(saved.optimizer, 3)
    run.optimizer.load_state_dict(saved.optimizer.state_dict())
    with pytest.raises(ValueError, match="set by a scheduler"):
        run.imported()


def test_schedules_go_on_where_one_cycle_stood_and_it_takes_over_again():
    runs = [Run(lambda model: T.SGD(model.parameters(), momentum=0.9)) for _ in range(2)]
    (run, oracle), (scheduler, twin) = runs, [lr_scheduler.OneCycleLR(own.optimizer, 0.05, 40) for own in runs]
    run.train(range(7), scheduler)
    hyper = {"lr": schedules.one_cycle(0.05, 40)}
    with pytest.raises(ValueError, match="'momentum' set by OneCycleLR"):
        run.imported(hyper=hyper)
    hyper["momentum"] = schedules.one_cycle(0.85, 40, start=0.95, end=0.95)
    with pytest.raises(ValueError, match="keeps no count"):
        run.imported(hyper=hyper)
    with pytest.warns(UserWarning, match="jumps from"):
        run.imported(hyper=hyper, count=6)

    step, state = run.imported(hyper=hyper, count=scheduler.last_epoch)
    state = advance(step, state, range(7, 27))
    assert_same_weights(state, oracle.train(range(27), twin).model)
    with pytest.warns(UserWarning, match="27 updates, but its scheduler stands at 7"):
        ftrain.export_torch(state, run.optimizer)
    for _ in range(20):
        scheduler.step()
    ftrain.export_torch(state, run.optimizer)
    assert_close(run.train(range(27, 35), scheduler).saved(), oracle.train(range(27, 35), twin).saved())


def test_the_most_specific_override_wins_and_groups_share_their_optimizers_count():
    def optimizers(model):
        groups = [{"params": own.parameters()} for own in (model.first, model.sometimes)]
        return {"a": T.Adam(groups), "b": T.Adam(model.never.parameters())}

    run = Run(optimizers).train(range(4))
    step, state = run.imported(hyper={"a.1": {"lr": lambda count: count / 8}, "a": {"lr": 0.25}, "lr": 1.0})
    assert step(state, 0)[1].lr == {"a.0": 0.25, "a.1": 0.5, "b": 1.0}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda own, param: own.register_step_pre_hook(print), "runs 'print' with each step"),
        (lambda own, param: own.register_step_post_hook(repr), "runs 'repr' with each step"),
        (lambda own, param: setattr(own, "step", len), "runs 'len' with each step"),
        (lambda own, param: own.param_groups[0].update(lr_scale=0.5), "'lr_scale' in its parameter group"),
        (lambda own, param: own.param_groups[0].update(no_decay=True), "'no_decay' in its parameter group"),
        (lambda own, param: own.state[param].update(shadow=1), "'shadow' for 'first.weight'"),
        (lambda own, param: own.state[param].pop("exp_avg"), "for 'first.weight', but with its settings"),
        (lambda own, param: own.state[param].update(exp_avg=torch.ones(4)), r"'exp_avg' for 'first.weight'.*\(4, 4\)"),
        (lambda own, param: own.param_groups[0]["params"].append(param), "lists 'first.weight' twice"),
        (lambda own, param: own.add_param_group({"params": torch.ones(3)}), "0 of Adam '1'.* not one of the model's"),
        (lambda own, param: [p.requires_grad_(False) for p in own.param_groups[0]["params"]], "nothing to train"),
    ],
)
def test_an_optimizer_that_would_not_go_on_the_same_is_refused(spoil, message):
    run = Run(adam).train(range(1))
    spoil(run.optimizer, run.model.first.weight)
    with pytest.raises(ValueError, match=message):
        run.imported()


def test_bad_arguments():
    model = Net()
    optimizer = adam(model)
    state = ftrain.import_torch(model, optimizer)[1]
    twins = T.Adam([{"params": own.parameters(), "name": "x"} for own in (model.late, model.never)])
    for error, message, arguments, options in [
        (TypeError, "load_state_dict first", (model, optimizer.state_dict()), {}),
        (TypeError, "Expected a torch.optim.Optimizer", (model, []), {}),
        (TypeError, "not a TrainState", (state, optimizer), {}),
        (TypeError, "hyper must be a dict", (model, optimizer), {"hyper": 0.1}),
        (ValueError, "given twice", (model, [optimizer, optimizer]), {}),
        (ValueError, "both be the partition 'x'", (model, twins), {}),
        (ValueError, "not on a copy", (copy.deepcopy(model), optimizer), {}),
        (ValueError, "Did you mean 'betas'", (model, optimizer), {"hyper": {"beta": 0.1}}),
        (ValueError, "Unknown optimizer or partition 'gen'", (model, optimizer), {"hyper": {"gen": {"lr": 0.1}}}),
        (ValueError, "count must be", (model, optimizer), {"count": -1}),
    ]:
        with pytest.raises(error, match=message):
            ftrain.import_torch(*arguments, **options)
    with pytest.raises(TypeError, match="export_torch takes a TrainState"):
        ftrain.export_torch(model, optimizer)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (optim.adam(amsgrad=True), "'max_exp_avg_sq' for 'first.weight', but Adam keeps"),
        (optim.radam(), "the state of radam, not of Adam"),
        (optim.ema(optim.adam(), 0.9), "'ema.average'.*optimizer alone"),
        (optim.partition({name: ("*", optim.adam()) for name in "ab"}, overlap=True), "named after none"),
    ],
)
def test_an_export_that_does_not_fit_changes_nothing(spec, message):
    run = Run(adam).train(range(2))
    step = make_train_step(loss_at, spec)
    state, before = advance(step, step.init(run.model), range(2)), run.saved()
    with pytest.raises(ValueError, match=message):
        ftrain.export_torch(state, run.optimizer)
    assert_close(run.saved(), before, rtol=0, atol=0)


def test_slots_that_no_optimizer_takes_are_named():
    model = Net()
    state = make_train_step(loss_at, optim.adam()).init(model)
    with pytest.warns(UserWarning, match="partition 'default' keeps for 'never.weight', 'never.bias'"):
        ftrain.export_torch(state, T.Adam(list(model.parameters())[:-2]))
