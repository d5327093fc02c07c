"""Runs `compute_scalars`, which makes some sixty torch calls, as host arithmetic or as one Triton kernel."""

import operator
from collections.abc import Callable
from functools import partial

import torch

from .. import tree
from .backend import total
from .lowering import ARITHMETIC_ERRORS, lower_to_host
from .plan import UpdatePlan
from .scalars import ScalarInputs, Scalars, compute_scalars
from .triton import check as triton_check
from .triton.scalar_kernel import ScalarKernel
from .triton.translate import Untranslatable

_dtype, _kind = operator.attrgetter("dtype"), operator.attrgetter("dtype", "ndim", "device")


def run_scalars(plan: UpdatePlan, inputs: ScalarInputs) -> Scalars:
    if plan.scalars_run_as == "torch":
        return _in_torch(plan, inputs)
    is_on_host, (leaves, structure) = plan.scalars_run_as == "host", tree.flatten(inputs)
    key = structure, *map(_dtype if is_on_host else _kind, leaves)
    if (function := plan.scalar_functions.get(key, ...)) is ...:
        function = lower_to_host(partial(compute_scalars, plan), inputs) if is_on_host else _kernel(plan, inputs)
        plan.scalar_functions[key] = function
    if function and not is_on_host:
        return function(*leaves)
    try:
        if function and ((scalars := function(*leaves)).schedules_in_range is None or scalars.schedules_in_range):
            return scalars
    except ARITHMETIC_ERRORS:
        pass
    return _in_torch(plan, inputs)  # on a CPU this also raises the error for a schedule out of range


def _in_torch(plan: UpdatePlan, inputs: ScalarInputs) -> Scalars:
    return compute_scalars(plan, inputs._replace(sum_squares=list(map(total, inputs.sum_squares))))


def _kernel(plan: UpdatePlan, inputs: ScalarInputs) -> Callable[..., Scalars] | None:
    """The kernel, if it gives torch's results for these inputs with no overflow and with one."""
    assert plan.packed_backend
    partial_sums = [k for k, sums in enumerate(inputs.sum_squares) if sums.ndim]  # they are the first leaves
    try:
        kernel = ScalarKernel(partial(compute_scalars, plan), inputs, summed=partial_sums)
    except Untranslatable:
        return None
    fill = [[torch.full_like(sums, value) for sums in inputs.sum_squares] for value in (3.0, torch.inf)]
    cases = [(case, partial(_in_torch, plan, case)) for case in (inputs._replace(sum_squares=sums) for sums in fill)]
    return kernel if plan.packed_backend.trusts(triton_check.scalar_failure(kernel, cases)) else None
