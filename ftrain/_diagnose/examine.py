"""`diagnose`: which passes it runs, and what it makes of them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._autodiff.objective import Evaluation
from .._interrupts import shielded
from .._messages import describe
from .._state.train_state import TrainState, check_state
from .._step.step import TrainStep
from .._tensors import own_modes, real
from .._update.buffers import stayed_finite
from ..optim._controls import Active, read_active
from .draws import OneStream
from .passes import Passes
from .report import Diagnoses, Diagnosis, LeafReport, worst_first

_LARGEST = torch.finfo(torch.float16).max
_EXPONENTS = range(-40, 65)
"""Of the scales that are tried."""


def diagnose(step: TrainStep, state: TrainState, *args: Any, active: Active = None) -> Any:
    """What `step(state, *args)` would meet, leaf by leaf: a `Diagnosis`, or for a dict of losses, a dict of them.

    It changes nothing, and draws the random numbers that the step would. It calls the loss several times, and waits
    for the device. Every loss is taken at the state's weights.

    >>> step = make_train_step(lambda p, x: (p["w"] * x.log()).sum(), optim.sgd(0.5))
    >>> report = ftrain.diagnose(step, step.init({"w": torch.ones(2), "b": torch.ones(2)}), torch.zeros(2))
    >>> report.found_inf, report.fault.operation, report.nonfinite, report.unreached
    (True, 'log', ('w',), ('b',))
    """
    _check(step, state)
    with shielded(), own_modes():
        contents, options = step._open(state), step._options
        on = [name for name, flag in read_active(options.program, active).items() if flag is None or flag]
        stream = OneStream(contents.devices) if step._whole and not step._whole.failure else None
        reports = Diagnoses()
        for loss in options.losses:
            wanted = contents.layout.union([name for name in loss.parts if name in on])
            reports[loss.key] = _examine(
                Passes(options, step._objectives[loss.key], loss, contents, wanted, args, stream)
            )
    return reports.get(None, reports)


def _check(step: TrainStep, state: TrainState) -> None:
    if not isinstance(step, TrainStep):
        raise TypeError(f"diagnose takes a step first, as in diagnose(step, state, batch), not {describe(step)}.")
    check_state(state, "diagnose")
    if state._layout.places:
        raise ValueError(
            "diagnose needs whole weights, and this state's are spread over the ranks. Save it with ftrain.save, and "
            "in one process make the step without a mesh, load the state with ftrain.load(path, like=step.init(model)) "
            "and diagnose that."
        )
    if step._options.mesh is not None:
        raise ValueError(
            "diagnose looks at one process's batch, and this step has a mesh. Make the same step without mesh= and "
            "shard=, and call diagnose(local_step, local_step.init(state), batch) on the rank whose batch you suspect."
        )
    if _torch.transform_level():
        raise RuntimeError(
            "diagnose reads values, so it can't run inside a torch.func transform. For a stack of states, diagnose "
            "ftrain.member(stack, index)."
        )


def _examine(passes: Passes) -> Diagnosis:
    contents, scale, dtype = passes.contents, passes.scale, passes.options.policy.compute
    actual = passes.as_the_step() if passes.wanted else Evaluation(None, None, {}, contents.buffers)
    loss, grads, buffers = None if actual.loss is None else actual.loss.item(), actual.grads, actual.buffers
    del actual  # and its aux
    exact, notes = dict[int, Tensor](), list[str]()
    is_sound, is_exact_sound = loss is None or math.isfinite(loss), None
    if grads and dtype == torch.float32 and scale == 1:
        exact = grads
    elif grads:
        try:
            reference = passes.in_float32()
        except Exception as error:  # such as a kernel for half precision only, or a lack of memory
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            notes.append(f"The loss can't run in float32, so underflow is unknown ({cause}).")
        else:
            exact = reference.grads
            is_exact_sound = _are_finite([*exact.values(), *([] if reference.loss is None else [reference.loss])])

    leaves = {contents.layout.paths[i]: _measure(grads.get(i), exact.get(i), scale, dtype) for i in passes.wanted}
    norm = math.hypot(*(leaf.grad_norm for leaf in leaves.values()))
    norm = math.nan if any(math.isnan(leaf.grad_norm) for leaf in leaves.values()) else norm
    are_finite = not any(leaf.nonfinite for leaf in leaves.values())
    is_double = any(grad.dtype == torch.float64 for grad in grads.values())
    is_too_large = are_finite and not norm * norm <= torch.finfo(torch.float64 if is_double else torch.float32).max
    spoiled = tuple(
        path
        for path, buffer in buffers.items()
        if grads and not all(stayed_finite(contents.buffers, {path: buffer}, contents.home))
    )
    has_grads = bool(grads)
    del grads, exact  # the passes below need the memory

    fault, largest = None, None
    if not is_sound:
        fault = passes.forward_fault()
        if is_exact_sound and dtype != torch.float32:
            notes.append(
                "In float32 the loss is finite. No loss scale helps a forward pass: run that part in float32 with "
                "autocast off, make its values smaller" + (", or use bf16." if dtype == torch.float16 else ".")
            )
    elif not are_finite:
        is_hopeless = is_exact_sound is False
        fault = passes.backward_fault(in_float32=is_hopeless)
        if is_hopeless:
            notes.append("The gradient isn't finite in float32 either, so no loss scale helps.")
    if is_too_large:
        notes.append("Each gradient is finite, but the sum of their squares overflows.")
    if dtype == torch.float16 and has_grads and is_sound and is_exact_sound is not False:
        room = min((leaf.headroom for leaf in leaves.values() if leaf.headroom), default=1.0)
        largest = _largest_scale(
            lambda own: _are_finite(passes.as_the_step(own).grads.values()), scale, are_finite, room
        )
        if largest is None:
            notes.append("No loss scale gives finite gradients in fp16.")
    found_inf = not is_sound or not are_finite or is_too_large or bool(spoiled)
    leaves = worst_first(leaves, dtype == torch.float16) if loss is not None else {}
    return Diagnosis(loss, scale, norm, found_inf, leaves, fault, largest, spoiled, dtype, str(passes.loss), (*notes,))


def _measure(grad: Tensor | None, exact: Tensor | None, scale: float, dtype: torch.dtype) -> LeafReport:
    """`grad` is the step's, still scaled. `exact` is float32's, unscaled."""
    if grad is None or not grad.numel():
        return LeafReport(grad is not None)
    grad = real(grad)
    values = grad.to(torch.promote_types(grad.dtype, torch.float32))
    norm, nonfinite = _norm(values) / scale, int((~values.isfinite()).sum()) / values.numel()
    if exact is None or not exact.isfinite().all():
        headroom = None if nonfinite else _ratio(_LARGEST, values.abs().max().item())
        return LeafReport(True, norm, nonfinite, headroom=headroom)
    exact = real(exact).to(values.dtype)
    # In fp16 a value is also lost when the gradient of an activation is, so there the step's own zeros count.
    is_lost = (values if dtype == torch.float16 else (exact * scale).half()) == 0
    underflow = int((is_lost & (exact != 0)).sum()) / max(int(exact.count_nonzero()), 1)
    headroom = _ratio(_LARGEST, exact.abs().max().item() * scale)
    size = _norm(exact)
    error = _norm(values / scale - exact) / size if size and not nonfinite else None
    return LeafReport(True, norm, nonfinite, underflow, headroom, error)


def _norm(values: Tensor) -> float:
    """The squares of very large or very small values would leave the range of float32."""
    largest = values.abs().max().item()
    return largest * torch.linalg.vector_norm(values / largest).item() if 0 < largest < math.inf else largest


def _ratio(limit: float, value: float) -> float:
    return limit / value if value else math.inf


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _largest_scale(fits: Callable[[float], bool], scale: float, fits_now: bool, room: float) -> float | None:
    """By trial, as an activation's gradient may overflow before any leaf's does. The leaves' `room` is a first guess."""
    least, most = (round(bound - math.log2(scale)) for bound in (_EXPONENTS[0], _EXPONENTS[-1]))
    good, bad = (0, max(most, 0) + 1) if fits_now else (min(least, 0) - 1, 0)
    guess, stride, has_fitted = math.floor(min(math.log2(room), most)), 1, fits_now
    while bad - good > 1:
        k = guess if good < guess < bad else (good + bad) // 2
        if fits(scale * 2.0**k):
            good, guess, has_fitted = k, k + stride, True
        else:
            bad, guess = k, k - stride
        stride *= 2
    return scale * 2.0**good if has_fitted else None
