"""Turns a torch function of a few small CPU tensors into NumPy code, in which an operation costs a tenth as much.

The function runs once, and each operator that depends on an input becomes one line of source. All else is a constant.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.modes import tracing
from .._base.tensors import address

_TEMPLATES = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "pow": "{0} ** {1}", "floor_divide": "{0} // {1}", "remainder": "{0} % {1}", "neg": "-{0}", "abs": "abs({0})",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}",
    "ge": "{0} >= {1}", "bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_not": "~{0}",
    "reciprocal": "1 / {0}", "rsqrt": "1 / np.sqrt({0})", "sqrt": "np.sqrt({0})", "cos": "np.cos({0})",
    "exp": "np.exp({0})", "log": "np.log({0})", "log1p": "np.log1p({0})", "round": "np.rint({0})",
    "minimum": "np.minimum({0}, {1})", "maximum": "np.maximum({0}, {1})", "where": "np.where({0}, {1}, {2})",
    "lerp": "np.where({2} < 0.5, {0} + {2} * ({1} - {0}), {1} - ({1} - {0}) * (1 - {2}))",
}  # fmt: skip
_COPIES = {"_to_copy", "clone", "detach", "alias", "expand"}
"""These keep the values. An expanded tensor stays small until it is used, since NumPy broadcasts it then."""
_FILLS = {"full_like", "ones_like", "zeros_like"}
_DTYPES = {torch.bool: np.bool_, torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}


class _NotLowerable(Exception):
    pass


def lower_to_numpy(function: Callable[[Any], Any], inputs: Any) -> Callable[..., Any] | None:
    """A function from the leaves of a pytree like `inputs` to what `function` gives for it.

    None if `function` uses an operator that has no template. It must be pure, and must not branch on a value.
    """
    leaves, structure = tree.flatten(inputs)
    recorder = _Recorder([leaf.clone() for leaf in leaves])  # one tensor may stand in several places
    try:
        with tracing(), recorder:
            outputs, output_structure = tree.flatten(function(structure.unflatten(recorder.inputs)))
        results = ", ".join(map(recorder.result, outputs))
    except _NotLowerable:
        return None
    arguments = ", ".join(f"x{k}" for k in range(len(leaves)))
    lines = [
        f"def lowered({arguments}):",
        "    with np.errstate(all='ignore'):",
        *(f"        {line}" for line in recorder.lines),
    ]
    scope: dict[str, Any] = recorder.constants | {
        "np": np,
        "stack": _stack,
        "tensor": _tensor,
        "unflatten": output_structure.unflatten,
    }
    exec(compile("\n".join([*lines, f"        return unflatten([{results}])"]), f"{__file__}<lowered>", "exec"), scope)
    return scope["lowered"]


class _Recorder(internals.EagerDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.lines, self.constants = inputs, list[str](), dict[str, Any]()
        self.names: dict[int, str] = {}
        """The variable of each tensor that depends on an input, by the tensor's id."""
        self.kept: list[Tensor] = []
        """Those tensors, alive so that no id is used twice."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if name in _FILLS or not any(map(self._varies, tree.leaves((args, kwargs)))):
            return result
        if not isinstance(result, Tensor):
            raise _NotLowerable
        self._assign(
            result, self._expression(name, list(internals.named_arguments(func, args, kwargs or {}).values()), result)
        )
        return result

    def result(self, value: Any) -> str:
        """The source of one output. An input is passed on as it is, and any other tensor is a new one at each call."""
        if not isinstance(value, Tensor):
            return self._constant(value)
        position = next((k for k, tensor in enumerate(self.inputs) if tensor is value), None)
        return f"tensor({self._operand(value)}, {tuple(value.shape)})" if position is None else f"x{position}"

    def _expression(self, name: str, args: list[Any], result: Tensor) -> str:
        if name in _COPIES or (name == "view" and args[0].shape == result.shape):
            return self._operand(args[0])
        if name == "stack" and args[1] == 1 and result.ndim == 2:
            return f"stack([{', '.join(map(self._operand, args[0]))}], {len(result)})"
        if name == "clamp":
            source = self._operand(args[0])
            for function, bound in zip(("maximum", "minimum"), args[1:]):
                source = source if bound is None else f"np.{function}({source}, {self._operand(bound)})"
            return source
        template = "{1} if {0} else {2}" if name == "where" and not result.ndim else _TEMPLATES.get(name)
        count = 0 if template is None else len(set(re.findall(r"\d}", template)))
        if template is None or args[count:] not in ([], [1] if name in ("add", "sub", "rsub") else []):  # alpha=1
            raise _NotLowerable
        return template.format(*map(self._operand, args[:count]))

    def _varies(self, value: Any) -> bool:
        return id(value) in self.names or any(value is tensor for tensor in self.inputs)

    def _operand(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return self._constant(value)
        if id(value) not in self.names:
            for k, tensor in enumerate(self.inputs):
                if tensor is value:
                    return self._assign(value, f"x{k}.numpy()" if value.ndim else f"x{k}.item()")
            if any(address(value) == address(tensor) for tensor in (*self.inputs, *self.kept)):
                raise _NotLowerable  # an alias of a varying tensor, made out of this mode's sight
            return self._constant(self._dtype(value)(value.tolist()))
        return self.names[id(value)]

    def _assign(self, tensor: Tensor, expression: str) -> str:
        self.kept.append(tensor)
        self.names[id(tensor)] = name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {self._constant(self._dtype(tensor))}({expression})")
        return name

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _dtype(self, tensor: Tensor) -> Any:
        if tensor.dtype not in _DTYPES:
            raise _NotLowerable
        return _DTYPES[tensor.dtype]


def _stack(columns: list[Any], rows: int) -> Any:
    table = np.empty((rows, len(columns)))
    for k, column in enumerate(columns):
        table[:, k] = column
    return table


def _tensor(value: Any, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.array(value if value.shape == shape else np.broadcast_to(value, shape)))
