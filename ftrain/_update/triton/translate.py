"""Translates elementwise torch code into Triton, by running it once on CPU tensors and recording its operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ..._base import compiler_internals, internals

TYPES = {
    torch.bool: "tl.int1", torch.int32: "tl.int32", torch.int64: "tl.int64",
    torch.float32: "tl.float32", torch.float64: "tl.float64",
}  # fmt: skip
_OPERATORS = {
    "mul": "{0} * {1}", "neg": "-1 * {0}", "abs": "tl.abs({0})", "exp": "tl.exp({0})", "log": "tl.log({0})",
    "cos": "tl.cos({0})", "sin": "tl.sin({0})", "erf": "tl.erf({0})", "floor": "tl.floor({0})", "ceil": "tl.ceil({0})",
    "round": "round_to_even({0})", "maximum": "maximum({0}, {1})", "minimum": "minimum({0}, {1})",
    "clamp_min": "maximum({0}, {1})", "clamp_max": "minimum({0}, {1})", "lerp": "lerp({0}, {1}, {2})",
    "bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}", "bitwise_not": "~{0}",
    "logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}", "logical_not": "~{0}",
}  # fmt: skip
"""Their operands are converted to the dtype of the result."""
_ON_BOOLS = {"mul": "{0} & {1}", "add": "{0} | {1}", "maximum": "{0} | {1}", "minimum": "{0} & {1}"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_IN_FLOAT64 = {"pow": "power", "log1p": "log1p", "expm1": "expm1", "tanh": "tanh"}
_VIEWS = {"detach", "alias", "expand"}
_COPIES = {"_to_copy", "clone", "convert_element_type"}
_FILLS = {"full_like", "ones_like", "zeros_like", "new_zeros", "new_ones", "new_full"}


class Untranslatable(Exception):
    """The message completes "the rule ..."."""


class Translator(internals.EagerDispatchMode):
    """A mode that writes one line of Triton to `lines` for each operator whose result depends on a bound tensor.

    A tensor is known by its memory, so that an alias has the same variable. All that the code computes from no bound
    tensor is a constant, and `constant` gives the source for it. The code must not branch on a value.
    Every variable is a vector, even for a scalar, since Triton's interpreter can't broadcast a scalar comparison.
    """

    def __init__(self, constant: Callable[[Tensor], str], prefix: str = "v") -> None:
        super().__init__()
        self._prefix = prefix
        self.lines: list[str] = []
        self.columns: dict[int, list[str]] = {}
        """For a matrix that `torch.stack` has made of vectors, by its memory, the variables of those."""
        self._constant, self._count = constant, 0
        self._variables: dict[int, str | None] = {}
        """None for a constant that the code has made."""
        self._alive: list[Tensor] = []
        self._inputs: set[int] = set()

    def bind(self, tensor: Tensor, variable: str) -> Tensor:
        """Make `tensor`, which shares its memory with no other, an input of the code."""
        self._set(tensor, variable)
        self._inputs.add(memory(tensor))
        return tensor

    def source(self, value: Any, dtype: torch.dtype) -> str:
        """A number's or a tensor's value, converted to `dtype`."""
        if dtype not in TYPES:
            raise Untranslatable(f"computes in {dtype}")
        if not isinstance(value, Tensor):
            return self._constant(torch.tensor(value, dtype=dtype, device="cpu"))
        if memory(value) not in self._variables:
            raise Untranslatable("reads a tensor that is not among its arguments")
        if (variable := self._variables[memory(value)]) is None:
            return self._constant(value.to(dtype))
        if value.dtype == dtype:
            return variable
        return f"({variable} != 0)" if dtype == torch.bool else f"{variable}.to({TYPES[dtype]})"

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        operands = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags or torch.Tag.data_dependent_output in func.tags:
            raise Untranslatable(f"calls {name}")
        if "out" in kwargs:
            raise Untranslatable(f"calls {name} with out=")
        if name in _FILLS or name == "lift_fresh" or all(self._variables.get(memory(t), "") is None for t in operands):
            result = func(*args, **kwargs)
            for tensor in tree.leaves(result):
                self._set(tensor, None)
            return result
        if name.endswith("_") and (memory(args[0]) in self._inputs or not args[0].is_contiguous()):
            raise Untranslatable("changes an argument in place")
        named = internals.named_arguments(func, args, kwargs)
        if name in _VIEWS:
            return func(*args, **kwargs)
        if (translate := self._translation(name.removesuffix("_"), named)) is None:
            if name.endswith("_") or not (decomposed := compiler_internals.decomposition(func)):
                raise Untranslatable(f"calls {name}, which has no Triton form")
            with self:
                return decomposed(*args, **kwargs)
        result = func(*args, **kwargs)
        if expression := translate(result):
            self._set(result, self._assign(expression))
        return result

    def _translation(self, name: str, named: dict[str, Any]) -> Callable[[Tensor], str | None] | None:
        """A function from the operator's result to its expression, or None if the operator must be decomposed."""
        args = list(named.values())
        if name == "view":
            return (lambda result: None) if not isinstance(args[1], torch.dtype) and args[0].numel() == 1 else None
        if name == "stack":
            return (lambda result: self._stack(args[0], result)) if args[1] == 1 and args[0][0].ndim == 1 else None
        if name in _COPIES:
            return lambda result: self._copy(args[0], result)
        if name in _COMPARISONS:
            dtype = torch.result_type(*args[:2])
            return lambda _: f"{self.source(args[0], dtype)} {_COMPARISONS[name]} {self.source(args[1], dtype)}"
        if name == "where":
            return lambda result: f"tl.where({self.source(args[0], torch.bool)}, {self._list(args[1:], result.dtype)})"
        if name in _OPERATORS and not named.get("decimals"):
            return lambda result: self._operator(name, args, result.dtype)
        is_known = name in _IN_FLOAT64 or (hasattr(self, f"_{name}_of") and not named.get("rounding_mode"))
        return (lambda result: self._function(name, args, result.dtype)) if is_known else None

    def _operator(self, name: str, args: list[Any], dtype: torch.dtype) -> str:
        if not dtype.is_floating_point and name in ("floor", "ceil", "round"):
            return self.source(args[0], dtype)
        template = _ON_BOOLS.get(name, _OPERATORS[name]) if dtype == torch.bool else _OPERATORS[name]
        return template.format(
            *(self.source(arg, dtype) for arg in args[: 1 + ("{1}" in template) + ("{2}" in template)])
        )

    def _function(self, name: str, args: list[Any], dtype: torch.dtype) -> str:
        if name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2, 3, 4):
            return " * ".join([self.source(args[0], dtype)] * int(args[1]))
        if name == "pow" and not isinstance(args[1], Tensor) and args[1] == 0.5:
            return self._sqrt_of(dtype, args[0])
        if name in _IN_FLOAT64:
            value = f"{_IN_FLOAT64[name]}({self._list(args, torch.float64)})"
            return f"{value if dtype.is_floating_point else f'round_to_even({value})'}.to({TYPES[dtype]})"
        return getattr(self, f"_{name}_of")(dtype, *args)

    def _add_of(self, dtype: torch.dtype, a: Any, b: Any, alpha: Any = 1, sign: str = "+") -> str:
        term = self.source(b, dtype) if alpha == 1 else f"{self.source(alpha, dtype)} * {self.source(b, dtype)}"
        return f"{self.source(a, dtype)} {'|' if dtype == torch.bool else sign} {term}"

    def _sub_of(self, dtype: torch.dtype, a: Any, b: Any, alpha: Any = 1) -> str:
        return self._add_of(dtype, a, b, alpha, "-")

    def _rsub_of(self, dtype: torch.dtype, a: Any, b: Any, alpha: Any = 1) -> str:
        return self._add_of(dtype, b, a, alpha, "-")

    def _div_of(self, dtype: torch.dtype, a: Any, b: Any, rounding_mode: None = None) -> str:
        return _quotient(self.source(a, dtype), self.source(b, dtype), dtype)

    def _reciprocal_of(self, dtype: torch.dtype, a: Any) -> str:
        return self._div_of(dtype, 1, a)

    def _sqrt_of(self, dtype: torch.dtype, a: Any) -> str:
        return f"tl.sqrt{'_rn' * (dtype == torch.float32)}({self.source(a, dtype)})"

    def _rsqrt_of(self, dtype: torch.dtype, a: Any) -> str:
        return _quotient(self.source(1, dtype), self._sqrt_of(dtype, a), dtype)

    def _addcmul_of(self, dtype: torch.dtype, a: Any, b: Any, c: Any, value: Any) -> str:
        return (
            f"{self.source(a, dtype)} + {self.source(value, dtype)} * {self.source(b, dtype)} * {self.source(c, dtype)}"
        )

    def _addcdiv_of(self, dtype: torch.dtype, a: Any, b: Any, c: Any, value: Any) -> str:
        return f"{self.source(a, dtype)} + {self.source(value, dtype)} * {self._div_of(dtype, b, c)}"

    def _sign_of(self, dtype: torch.dtype, a: Any) -> str:
        x = self.source(a, dtype)
        return f"({x} > 0).to({TYPES[dtype]}) - ({x} < 0).to({TYPES[dtype]})"

    def _signbit_of(self, dtype: torch.dtype, a: Tensor) -> str:
        return f"{self.source(a, torch.float32)}.to(tl.int32, bitcast=True) < 0"

    def _clamp_of(self, dtype: torch.dtype, a: Any, low: Any, high: Any) -> str:
        value = self.source(a, dtype) if low is None else f"maximum({self._list([a, low], dtype)})"
        return value if high is None else f"minimum({value}, {self.source(high, dtype)})"

    def _floor_divide_of(self, dtype: torch.dtype, a: Any, b: Any) -> str:
        if not dtype.is_floating_point:
            return f"({self.source(a, dtype)} - ({self._remainder_of(dtype, a, b)})) // {self.source(b, dtype)}"
        x, y = self._exact_operands(dtype, a, b)
        return f"tl.floor({x} / {y}).to({TYPES[dtype]})"

    def _remainder_of(self, dtype: torch.dtype, a: Any, b: Any) -> str:
        """With the divisor's sign, where Triton's `%` has the dividend's."""
        if not dtype.is_floating_point:
            x, y = self.source(a, dtype), self.source(b, dtype)
            return f"{x} % {y} + ((({x} % {y}) != 0) & (({x} ^ {y}) < 0)).to({TYPES[dtype]}) * {y}"
        x, y = self._exact_operands(dtype, a, b)
        return f"({x} - tl.floor({x} / {y}) * {y}).to({TYPES[dtype]})"

    def _exact_operands(self, dtype: torch.dtype, a: Any, b: Any) -> tuple[str, str]:
        """`a` and `b` in float64. Refuses a divisor such as 0.1, where `floor(a / b)` can differ from `a // b`."""
        if isinstance(b, Tensor) or not (float(b).is_integer() or abs(math.frexp(b)[0]) == 0.5):
            raise Untranslatable("takes // or % of floats, by other than a whole number or a power of two")
        return f"{self.source(a, dtype)}.to(tl.float64)", f"{self.source(b, dtype)}.to(tl.float64)"

    def _copy(self, tensor: Tensor, result: Tensor) -> str | None:
        if (columns := self.columns.get(memory(tensor))) is None:
            return self.source(tensor, result.dtype)
        self._set(result, "")
        self.columns[memory(result)] = [f"{column}.to({TYPES[result.dtype]})" for column in columns]
        return None

    def _stack(self, vectors: Sequence[Tensor], result: Tensor) -> None:
        self._set(result, "")
        self.columns[memory(result)] = [self.source(vector, result.dtype) for vector in vectors]

    def _list(self, values: Sequence[Any], dtype: torch.dtype) -> str:
        return ", ".join(self.source(value, dtype) for value in values)

    def _assign(self, expression: str) -> str:
        self._count += 1
        self.lines.append(f"{self._prefix}{self._count} = {expression}")
        return f"{self._prefix}{self._count}"

    def _set(self, tensor: Tensor, variable: str | None) -> None:
        self._variables[memory(tensor)] = variable
        self._alive.append(tensor)


def memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def literal(tensor: Tensor) -> str:
    """The source of a constant whose elements are all the same."""
    first, *others = tensor.flatten().tolist()
    if any(repr(other) != repr(first) for other in others):
        raise Untranslatable("has a constant whose elements differ")
    return (
        f"tl.full([TILE], {repr(first) if math.isfinite(first) else f'float({repr(first)!r})'}, {TYPES[tensor.dtype]})"
    )


def _quotient(a: str, b: str, dtype: torch.dtype) -> str:
    """Triton's `/` is approximate in float32. Integers come from torch's decompositions, which round towards zero."""
    if not dtype.is_floating_point:
        return f"({a} // {b})"
    return f"tl.div_rn({a}, {b})" if dtype == torch.float32 else f"({a} / {b})"
