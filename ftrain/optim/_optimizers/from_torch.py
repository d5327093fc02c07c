"""`from_torch`: any `torch.optim.Optimizer` as a pure update."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from ..._base import internals
from ..._base.errors import describe
from ..._base.interrupts import interruptible
from ..._base.modes import is_transformed
from ..._base.numbers import is_number
from ..._optim_core.hyper import Declared, Range, check_hyper, label
from ..._optim_core.stage import Result, Slots
from ...schedules._schedule import Schedule
from .._rule import Rule
from .torch_state import Capture

Named: TypeAlias = dict[str, Tensor]
_ANY = Range(-math.inf, math.inf, with_high=True)


@dataclass(frozen=True, init=False)
class from_torch(Rule):
    """A `torch.optim.Optimizer` class as a spec: `from_torch(cls, **kwargs)` runs `cls(params, **kwargs)`.

    Each step builds a new instance on copies of the weights and of its state, so the step stays pure and a skip atomic.
    The update isn't fused, and forces host-device syncs. A numeric argument may be a schedule, and obeys `hyper=`.

    The optimizer finds unscaled gradients in `.grad`. If its `step` takes a closure it gets one, which works in any
    grad mode and draws the same random numbers each time. Buffers move once, and an overflow in any call is one skip.

    Slots: the keys of the optimizer's `state[param]`, with `step_` for its `step`. Any other state that it keeps, in
    attributes or parameter groups, is under `optimizer`.

    Examples:
        >>> spec = optim.from_torch(torch.optim.LBFGS, line_search_fn="strong_wolfe")
    """

    scope: ClassVar[Literal["external"]] = "external"
    cls: type[torch.optim.Optimizer]
    kwargs: Mapping[str, Any]

    def __init__(self, cls: type[torch.optim.Optimizer], /, **kwargs: Any) -> None:
        if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
            raise TypeError(
                f"from_torch takes an Optimizer class and its arguments, as in from_torch(torch.optim.Adam, lr=1e-3), "
                f"not {describe(cls)}."
            )
        object.__setattr__(self, "cls", cls)
        object.__setattr__(self, "kwargs", kwargs)
        for declared in self._hyperparameters.values():
            check_hyper(declared, declared.value)
        for name, value in kwargs.items():
            if name not in self._hyperparameters and _count_callables(value) > _count_callables(self._arguments[name]):
                raise ValueError(
                    f"{cls.__name__} doesn't keep {name!r} in its parameter group, as a number or a tuple of them, so "
                    "a schedule could not change it. Give a number."
                )

    def __repr__(self) -> str:
        arguments = [self.cls.__name__, *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"from_torch({', '.join(arguments)})"

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        raise TypeError(f"{self.cls.__name__} needs all its leaves at once.")

    def _kind(self) -> str:
        return self.cls.__name__

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """The constructor's keyword arguments, with schedules and 0-d tensors replaced by numbers.

        As with torch's schedulers, a schedule's current value is written to the parameter groups after construction.
        """
        defaults = {
            name: parameter.default
            for cls in reversed(self.cls.__mro__)
            for name, parameter in inspect.signature(cls.__init__).parameters.items()  # type: ignore[misc]
        }

        def as_constant(name: str, value: Any, default: Any) -> Any:
            if isinstance(value, tuple | list) and isinstance(default, tuple | list) and len(value) == len(default):
                items = [as_constant(name, *pair) for pair in zip(value, default)]
                return tuple(items) if isinstance(default, tuple) or isinstance(value, tuple) else items
            if isinstance(value, Tensor) and value.ndim == 0:
                return value.item()
            is_function = callable(value) and not isinstance(value, type)
            if isinstance(value, Schedule) or (is_function and (name == "lr" or is_number(default))):
                first = float(value(torch.tensor(0, device="cpu")))
                # Avoid 0, for which the optimizer might not allocate a buffer.
                return first or (default if is_number(default) and default else 1e-3)
            return value

        return {name: as_constant(name, value, defaults.get(name)) for name, value in self.kwargs.items()}

    @cached_property
    def _hyperparameters(self) -> dict[str, Declared]:
        """The numeric entries of a parameter group, found by building the optimizer on a dummy parameter."""
        with internals.outside_transforms(), torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            example = self.cls([nn.Parameter(torch.ones(2, 2, device="cpu"))], **self._arguments)
        declared = {}
        for name, default in example.param_groups[0].items():
            length = len(default) if isinstance(default, tuple) else None
            if all(map(is_number, default if length else [default])):
                bounds = Range() if name == "lr" else _ANY
                is_varying = self.kwargs.get(name) is not self._arguments.get(name)
                declared[name] = Declared(
                    label(self._kind(), name), self.kwargs[name] if is_varying else default, bounds, length
                )
        return declared

    def _build(self, params: Named) -> tuple[Any, Capture]:
        """Construct the optimizer on contiguous copies of `params`."""
        if is_transformed():
            raise RuntimeError(
                f"{self._kind()} from torch.optim works in place and on the host, so it can't run inside a torch.func "
                "transform. Use one of ftrain's own optimizers."
            )
        param_copies = {
            path: nn.Parameter(param.clone(memory_format=torch.contiguous_format)) for path, param in params.items()
        }
        optimizer = self.cls(list(param_copies.values()), **self._arguments)
        return optimizer, Capture(optimizer, param_copies)

    def _first_state(self, params: Named) -> dict[str, Any]:
        """The initial slots. A second instance on other weights reveals which attributes depend on the weights."""
        capture = self._build(params)[1]
        capture.keep_differences(self._build({path: 2 * param + 1 for path, param in params.items()})[1])
        return capture.take()

    def _step(
        self,
        params: Named,
        grads: Named,
        slots: Mapping[str, Any],
        h: Mapping[str, Any],
        evaluate: Callable[[Named], tuple[Tensor | None, Named]] | None,
    ) -> tuple[Named, dict[str, Any]]:
        """Run `optimizer.step`, and return the new weights and slots.

        `evaluate(weights)` gives the loss and gradients at `weights`. `evaluate({})` reuses the ones at `params`.
        """
        optimizer, capture = self._build(params)
        param_copies = capture.params
        changes = self._changes(optimizer.param_groups[0], h)
        capture.restore(slots)
        groups = [group for inner in capture.optimizers.values() for group in inner.param_groups]
        originals = [{name: group[name] for name in changes if name in group} for group in groups]
        for group, original in zip(groups, originals):
            group.update({name: changes[name] for name in original})
        if callable(getattr(optimizer, "train", None)):  # schedule-free optimizers must be in train mode
            optimizer.train()

        def set_grads(grads: Named) -> None:
            for path, param in param_copies.items():
                grad = grads.get(path)
                param.grad = None if grad is None else grad.clone(memory_format=torch.contiguous_format)
                if grad is not None and isinstance(optimizer, torch.optim.SparseAdam):
                    param.grad = grad.to_sparse(1)

        def closure() -> Tensor | None:
            assert evaluate is not None
            is_unmoved = all(torch.equal(param_copies[path], param) for path, param in params.items())
            loss, grads = evaluate({} if is_unmoved else {path: param.detach() for path, param in param_copies.items()})
            set_grads(grads)
            return None if loss is None else loss.clone()

        set_grads(grads)
        with torch.enable_grad():
            interruptible(optimizer.step, **self._closure_argument(optimizer, closure if evaluate else None))
        for group, original in zip(groups, originals):
            group.update({name: value for name, value in original.items() if group[name] is changes[name]})
        return {path: param.detach() for path, param in param_copies.items()}, capture.take()

    def _changes(self, built: Mapping[str, Any], h: Mapping[str, Any]) -> dict[str, Any]:
        """The hyperparameters that differ from what the constructor was given, as Python numbers."""

        def plain(value: Any, like: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(plain, value, like))
            number = value.item()
            return int(number) if isinstance(like, int) and number.is_integer() else number

        values = {name: plain(value, built[name]) for name, value in h.items()}
        return {name: value for name, value in values.items() if value != built[name]}

    def _closure_argument(self, optimizer: Any, closure: Callable[[], Any] | None) -> dict[str, Any]:
        """The keyword argument that passes `closure` to `optimizer.step`, or nothing if `step` takes no closure."""
        parameters = inspect.signature(optimizer.step).parameters
        name = next((n for n, p in parameters.items() if "closure" in n or p.kind == p.VAR_KEYWORD), None)
        if name is None:
            return {}
        takes_kwargs = parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        if closure is None and not takes_kwargs and parameters[name].default is inspect.Parameter.empty:
            raise TypeError(f"{self._kind()} evaluates the loss itself, so it needs a whole step, not an update alone.")
        return {} if closure is None else {"closure" if takes_kwargs else name: closure}


def _count_callables(value: Any) -> int:
    return sum(map(callable, value if isinstance(value, tuple | list) else [value]))
