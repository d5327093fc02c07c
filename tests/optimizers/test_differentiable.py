"""The optimizers of torch.optim and the parts of chains inside torch.func's transforms."""

import pytest
import torch
from torch.testing import assert_close

from ftrain import make_train_step, optim

PARTS = [
    optim.scale_by_adam(),
    optim.scale_by_rms(eps_in_sqrt=False),
    optim.scale_by_trust_ratio(),
    optim.clip_by_value(0.5),
    optim.clip_by_leaf_norm(0.5),
    optim.adaptive_grad_clip(0.1),
    optim.add_noise(0.1, 0.5, seed=0),
]
SPECS = {
    type(spec).__name__: optim.chain(spec, optim.sgd()) if spec in PARTS else spec
    for spec in [
        optim.adamax(),
        optim.nadam(),
        optim.radam(betas=(0.9, 0.99)),
        optim.rmsprop(momentum=0.5, centered=True),
        optim.adagrad(),
        optim.adadelta(),
        optim.adafactor(),
        optim.rprop(),
        optim.asgd(),
        optim.muon(ns_dtype=torch.float64, ns_steps=2),
        optim.sparse_adam(),
        *PARTS,
    ]
}
INPUTS = torch.tensor([[1.0, 2.0], [0.5, 0.0], [0.0, 0.0]], dtype=torch.float64)


@pytest.mark.parametrize("name", SPECS)
def test_meta_gradients_are_right_at_zero_gradients_and_under_vmap(name):
    """A value, a row and the whole leaf "idle" have the gradient 0."""
    step = make_train_step(
        lambda p: (p["w"] * INPUTS).sin().square().sum() + (0 * p["idle"].square()).sum(), SPECS[name]
    )

    def after_training(point):
        state = step.init({"w": point[1:7].view(3, 2), "idle": point[7:].view(1, 2)})
        for _ in range(7 if name == "radam" else 2):  # it adapts from the sixth
            state, _ = step(state, hyper={"lr": point[0]})
        return sum(leaf.square().sum() for leaf in state.params.values())

    point, direction = 0.1 + torch.rand(2, 9, dtype=torch.float64) / 2
    above, below = torch.func.vmap(after_training)(torch.stack([point + 1e-6 * direction, point - 1e-6 * direction]))
    gradient, value = torch.func.grad_and_value(after_training)(point)
    assert_close((above + below) / 2, value)
    assert_close(gradient @ direction, (above - below) / 2e-6, rtol=1e-5, atol=1e-7)
