"""Each private torch API that ftrain uses still does what ftrain takes it to do."""

import re
from pathlib import Path

import torch
from torch import nn

import ftrain
from ftrain import _torch


def test_no_other_file_uses_a_private_torch_api():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|\._(parameters|modules|backward_hooks)\b")
    users = [path.name for path in Path(ftrain.__file__).parent.rglob("*.py") if private.search(path.read_text())]
    assert users == ["_torch.py"]


def test_module_tables():
    module = nn.Sequential(nn.BatchNorm1d(1))
    assert set(_torch.MODULE_TABLES) <= vars(module).keys()
    assert (_torch.own_children(module), _torch.own_parameters(module)) == ({"0": module[0]}, {})
    assert _torch.own_parameters(module[0])["bias"] is module[0].bias
    assert _torch.own_buffers(module[0])["running_var"] is module[0].running_var


def test_gradient_hooks():
    tensor = torch.ones(1, requires_grad=True)
    assert _torch.gradient_hooks(tensor) == []
    tensor.register_hook(abs)
    assert _torch.gradient_hooks(tensor) == [abs]


def test_transform_levels():
    seen, escaped = [], []

    def look(x):
        with _torch.outside_transforms():
            outside = torch.ones(1)
        seen.append(
            (_torch.transform_level(), _torch.is_differentiating(), _torch.level_of(x), _torch.level_of(outside))
        )
        escaped.append(x)
        return x.sum()

    look(torch.ones(1))
    torch.func.vmap(look)(torch.ones(1))
    torch.func.vmap(torch.func.grad(look))(torch.ones(1))
    assert seen == [(0, False, -1, -1), (1, False, 1, -1), (2, True, 2, -1)]
    assert _torch.level_of(escaped[-1]) == -2


def test_saved_tensor_hook():
    assert _torch.saved_tensor_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert _torch.saved_tensor_hook() is abs


def test_concatenate_and_copy_all():
    matrix, target = torch.arange(4.0).view(2, 2), torch.zeros(2, 2).half()
    assert _torch.concatenate([matrix.t(), torch.ones(())]).tolist() == [0, 2, 1, 3, 1]
    assert _torch.concatenate([matrix]).data_ptr() == matrix.data_ptr()
    _torch.copy_all([target], [matrix.t()])
    assert target.tolist() == [[0, 2], [1, 3]]


def test_copy_on_write():
    for original in (torch.ones(2), torch.from_numpy(torch.ones(2).numpy())):
        assert (_torch.copy_on_write(original).add_(1).tolist(), original.tolist()) == ([2, 2], [1, 1])


def test_inductor_with_dynamic_rows():
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or _torch.inductor(graph, inputs, {})
    double, example = torch.compile(lambda x: 2 * x, backend=backend, dynamic=False), torch.ones(3)
    _torch.mark_rows_dynamic(example)
    assert (double(example).sum(), double(torch.ones(5)).sum(), len(graphs)) == (6, 10, 1)


def test_an_optimizers_step_hooks_can_be_listed():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    assert _torch.step_hooks(optimizer) == [print, repr]
