"""Other people's optimizers, made pure."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from ..._base import internals
from ..._base.errors import describe
from ..._base.interrupts import interruptible
from ..._base.modes import is_transformed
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
    It isn't fused, and it makes the host wait for the device. A numeric argument may be a schedule, and obeys `hyper=`.

    The optimizer finds unscaled gradients in `.grad`. If its `step` takes a closure it gets one, which works in any
    grad mode and draws the same random numbers each time. Buffers move once, and an overflow in any call is one skip.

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
        """For the constructor. As under torch's schedulers, a schedule's values go into the groups afterwards."""
        defaults = {
            name: parameter.default
            for cls in reversed(self.cls.__mro__)
            for name, parameter in inspect.signature(cls.__init__).parameters.items()  # type: ignore[misc]
        }

        def fixed(name: str, value: Any, default: Any) -> Any:
            if isinstance(value, tuple | list) and isinstance(default, tuple | list) and len(value) == len(default):
                items = [fixed(name, *pair) for pair in zip(value, default)]
                return tuple(items) if isinstance(default, tuple) or isinstance(value, tuple) else items
            if isinstance(value, Tensor) and value.ndim == 0:
                return value.item()
            is_function = callable(value) and not isinstance(value, type)
            if isinstance(value, Schedule) or (is_function and (name == "lr" or _is_number(default))):
                first = float(value(torch.tensor(0, device="cpu")))
                return first or (default if _is_number(default) and default else 1e-3)  # 0 might spare a slot
            return value

        return {name: fixed(name, value, defaults.get(name)) for name, value in self.kwargs.items()}

    @cached_property
    def _hyperparameters(self) -> dict[str, Declared]:
        with internals.outside_transforms(), torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            example = self.cls([nn.Parameter(torch.ones(2, 2, device="cpu"))], **self._arguments)
        found = {}
        for name, default in example.param_groups[0].items():
            length = len(default) if isinstance(default, tuple) else None
            if all(map(_is_number, default if length else [default])):
                bounds = Range() if name == "lr" else _ANY
                is_varying = self.kwargs.get(name) is not self._arguments.get(name)
                found[name] = Declared(
                    label(self._kind(), name), self.kwargs[name] if is_varying else default, bounds, length
                )
        return found

    def _build(self, params: Named) -> tuple[Any, Capture]:
        if is_transformed():
            raise RuntimeError(
                f"{self._kind()} from torch.optim works in place and on the host, so it can't run inside a torch.func "
                "transform. Use one of ftrain's own optimizers."
            )
        private = {
            path: nn.Parameter(param.clone(memory_format=torch.contiguous_format)) for path, param in params.items()
        }
        optimizer = self.cls(list(private.values()), **self._arguments)
        return optimizer, Capture(optimizer, private)

    def _first_state(self, params: Named) -> dict[str, Any]:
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
        """The new weights and slots. `evaluate({})` gives the loss and gradients at `params`, at no cost."""
        optimizer, capture = self._build(params)
        private = capture.params
        changes = self._changes(optimizer.param_groups[0], h)
        capture.restore(slots)
        groups = [group for own in capture.optimizers.values() for group in own.param_groups]
        before = [{name: group[name] for name in changes if name in group} for group in groups]
        for group, own in zip(groups, before):
            group.update({name: changes[name] for name in own})
        if callable(getattr(optimizer, "train", None)):  # schedule-free optimizers ask for that
            optimizer.train()

        def fill(grads: Named) -> None:
            for path, param in private.items():
                grad = grads.get(path)
                param.grad = None if grad is None else grad.clone(memory_format=torch.contiguous_format)
                if grad is not None and isinstance(optimizer, torch.optim.SparseAdam):
                    param.grad = grad.to_sparse(1)

        def closure() -> Tensor | None:
            assert evaluate is not None
            is_still = all(torch.equal(private[path], param) for path, param in params.items())
            loss, grads = evaluate({} if is_still else {path: param.detach() for path, param in private.items()})
            fill(grads)
            return None if loss is None else loss.clone()

        fill(grads)
        with torch.enable_grad():
            interruptible(optimizer.step, **self._closure_argument(optimizer, closure if evaluate else None))
        for group, own in zip(groups, before):
            group.update({name: value for name, value in own.items() if group[name] is changes[name]})
        return {path: param.detach() for path, param in private.items()}, capture.take()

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
        parameters = inspect.signature(optimizer.step).parameters
        name = next((n for n, p in parameters.items() if "closure" in n or p.kind == p.VAR_KEYWORD), None)
        if name is None:
            return {}
        is_open = parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        if closure is None and not is_open and parameters[name].default is inspect.Parameter.empty:
            raise TypeError(f"{self._kind()} evaluates the loss itself, so it needs a whole step, not an update alone.")
        return {} if closure is None else {"closure" if is_open else name: closure}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _count_callables(value: Any) -> int:
    return sum(map(callable, value if isinstance(value, tuple | list) else [value]))
