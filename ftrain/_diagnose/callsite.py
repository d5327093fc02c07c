"""Shared by the forward and backward watches: checks for non-finite values, and the call site of a torch call."""

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base import internals
from .._base.containers import tensors_in
from .._base.errors import is_library
from .._base.tensors import real
from .._modules.model import Model
from .report import Fault


@dataclass(frozen=True)
class Call:
    """A torch call, with the module and the line of user code that made it."""

    operation: str
    module: str | None
    kind: str | None
    """The class of the innermost running module, which may be one that the state doesn't have."""
    line: str | None
    phrase: str = ""
    """`line` as a phrase for messages, such as ", on line 3 of model.py"."""

    def __str__(self) -> str:
        inside = f" in the module {self.module!r}" if self.module else " in the model" if self.module == "" else ""
        kind = "" if not self.kind else f" ({self.kind})" if inside else f" in a {self.kind}"
        return f"{self.operation}{inside}{kind}{self.phrase if self.line else ''}"

    def fault(self, phase: str, message: str, source: str | None = None) -> Fault:
        return Fault(phase, self.module, self.operation, source, self.line, message)


class Watch(TorchFunctionMode):
    """Intercepts each torch call of a loss. The running module is found on Python's stack, so no module is hooked."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.paths = model, {id(site.module): site.path for site in model.sites}
        self.fault: Fault | None = None

    def around(self, function: Callable[..., Any], *, is_shared: bool, gets_shared: bool) -> Callable[..., Any]:
        """Watch a loss, whose argument after `params` may be the shared result, or the function that makes that."""

        def watched(params: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.fault:  # in an earlier microbatch
                return function(params, *args, **kwargs)
            shared, own = (args[0], args[1:]) if gets_shared else (None, args)
            self.begin(params, (*own, kwargs) if kwargs else own, tensors_in(shared, objects=True))
            with self:
                result = function(params, *args, **kwargs)
            if is_shared:
                self.end_shared(tensors_in(result, objects=True))
            else:
                self.end(result[0] if isinstance(result, tuple) and result else result)
            return result

        return watched

    def begin(self, params: Any, args: tuple[Any, ...], shared: list[Tensor]) -> None:
        pass

    def end(self, loss: Any) -> None:
        pass

    def end_shared(self, results: list[Tensor]) -> None:
        pass

    def call(self, func: Any) -> Call:
        frame, module, kind, line, line_phrase = inspect.currentframe(), None, None, None, ""
        while frame and frame.f_code.co_qualname != "Watch.around.<locals>.watched":
            code = frame.f_code
            if line is None and not is_library(code.co_filename):
                line, file = f"{code.co_filename}:{frame.f_lineno}", os.path.basename(code.co_filename)
                is_cell = file.removesuffix(".py").isdigit() or file.startswith("<")
                line_phrase = f", on line {frame.f_lineno} {f'in {code.co_qualname}' if is_cell else f'of {file}'}"
            is_method = module is None and code.co_argcount and code.co_varnames[0] == "self"
            if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                module, kind = self.paths.get(id(owner)), kind or type(owner).__name__
            frame = frame.f_back
        return Call(name_of(func), module, kind, line, line_phrase)


def name_of(func: Any) -> str:
    """The name of a function, an operator or a property, without surrounding underscores."""
    name = getattr(func, "__name__", str(func))
    return func.__self__.__name__ if name == "__get__" else name.strip("_")


def extremes(tensor: Tensor | None) -> tuple[float, float]:
    """A tensor's min and max, even under a transform. Both are NaN if it has a NaN, and 0 if it has no floats."""
    if tensor is None:
        return 0.0, 0.0
    with internals.outside_modes(), internals.outside_transforms(), torch.no_grad():
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_nested or tensor.is_meta:
            return 0.0, 0.0
        values = torch.func.debug_unwrap(tensor).detach()
        values = real(values if values.layout == torch.strided else values.to_dense())
        if not values.numel():
            return 0.0, 0.0
        least, greatest = torch.aminmax(values.float() if values.itemsize == 1 else values)
        return least.item(), greatest.item()


def flaw(tensor: Tensor | None) -> str | None:
    """The worst non-finite value in a tensor: `"NaN"`, then `"inf"`, then `"-inf"`. None if all are finite."""
    least, greatest = extremes(tensor)
    return "NaN" if math.isnan(greatest) else "inf" if greatest == math.inf else "-inf" if least == -math.inf else None
