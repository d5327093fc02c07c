"""Traces a function of tensors into a graph of operators, with no value in sight, and compiles the graph."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import tree
from .._base import internals
from .._base.errors import first_line
from .._base.modes import tracing
from .._grad.guard import NeedsAutograd, UnsupportedLossError
from .reads import is_applied, is_installed
from .replay import is_recordable
from .signature import is_plain

_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__float__", "__int__", "__index__", "__bool__"}
_MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_IN_TORCH = "as a number, an index or a condition"
_OPTIONS = {
    "fallback_random": True,  # the draws of the eager step
    "emulate_precision_casts": True,  # half precision rounds, overflows and underflows where the eager step does
    "assert_indirect_indexing": True,  # the loss's own indices, such as labels, may be out of range
    "size_asserts": False,  # the signature has checked
    "deterministic": True,  # or a GPU's sums are ordered by what was fastest in this process
    "triton.cudagraphs": False,  # replay.py records them
    "compile_threads": 1,
}


class Graph:
    """`function(tensors)`, which gives a list of tensors, for tensors like `examples`.

    The other tensors that it reads become further inputs, so that none of their values is fixed.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], list[Tensor]], examples: Sequence[Tensor]) -> None:
        def traced(*tensors: Tensor) -> list[Tensor]:
            with tracing(), _NoReads(), _PlainLSTM(), _NoHiddenUse():
                return function(tensors)

        try:
            with torch.compiler.set_stance("force_eager"):  # a compiled submodule is traced like any other
                self._module = internals.trace(traced, examples)
        except Exception as error:
            raise _untraceable(error) from error
        self._graph, self._examples = self._module.graph, list(examples)
        self._graph.set_codegen(torch.fx.graph.CodeGen())  # plain arguments, so that there can be more of them
        self._inputs = self._graph.find_nodes(op="placeholder")
        outputs: Any = self._graph.output_node().args[0]
        self._outputs = list(outputs)
        self._graph.eliminate_dead_code()
        self.outside: list[Tensor] = []
        """Those other tensors, which follow the function's own inputs."""
        self._lift_outside_tensors()
        self.is_recordable = is_recordable(self._graph)

    def write(self, output: int, *, over: int | None, like: Tensor) -> None:
        """Store an output instead of returning it: over an input, or in a new last input."""
        target = self._add_input(like) if over is None else self._inputs[over]
        with self._graph.inserting_before(self._graph.output_node()):
            self._graph.call_function(torch.ops.aten.copy_.default, (target, self._outputs[output]))
        self._outputs[output] = None

    def compile(self) -> Callable[..., Sequence[Tensor]]:
        self._graph.output_node().args = ([node for node in self._outputs if node is not None],)
        self._module.recompile()
        is_cpu = all(example.is_cpu for example in self._examples)
        return internals.compile_trace(self._module, self._examples, _OPTIONS | {"cpp_wrapper": is_cpu})

    def _lift_outside_tensors(self) -> None:
        lifted: dict[int, torch.fx.Node] = {}
        for node in self._graph.find_nodes(op="get_attr"):
            tensor = getattr(self._module, node.target)
            is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
            if isinstance(tensor, Tensor) and not is_literal:
                if not is_plain(tensor):
                    raise RuntimeError(
                        "With jit=True the loss can't read a tensor that is sparse or lazily conjugated. Use a plain "
                        'one, from .to_dense() or .clone(), or use jit="auto".'
                    )
                if id(tensor) not in lifted:
                    lifted[id(tensor)] = self._add_input(tensor)
                    self.outside.append(tensor)
                node.replace_all_uses_with(lifted[id(tensor)])
                self._graph.erase_node(node)

    def _add_input(self, like: Tensor) -> torch.fx.Node:
        with self._graph.inserting_after(self._inputs[-1]):
            self._inputs.append(self._graph.placeholder(f"further_{len(self._inputs)}"))
        self._examples.append(like)
        return self._inputs[-1]


class _NoReads(TorchFunctionMode):
    """A tensor that the loss closes over is real, so torch would let it be read, and the value would stay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS or (name in _MAKERS and any(map(_is_list_of_tensors, [*args, *(kwargs or {}).values()]))):
            raise _read(name)
        return func(*args, **(kwargs or {}))


class _PlainLSTM(TorchFunctionMode):
    """oneDNN's kernel keeps what its backward pass needs only in grad mode, and a trace runs outside that."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not torch.lstm:
            return func(*args, **(kwargs or {}))
        backend: Any = torch.backends.mkldnn
        was_enabled, backend.enabled = backend.enabled, False
        try:
            return func(*args, **(kwargs or {}))
        finally:
            backend.enabled = was_enabled


class _NoHiddenUse(internals.DispatchMode):
    """The same for the reads that torch makes itself, as of an index or a size. And for writes to such a tensor."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "tags"):  # such as torch.cond
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise _read(_IN_TORCH)
        if any(type(t) in (Tensor, nn.Parameter) for t in tree.leaves(internals.written_arguments(func, args, kwargs))):
            raise UnsupportedLossError(
                "That changes a tensor outside the state in place, and tracing would repeat the change. Make it a "
                'buffer of a module that init is given, put a module outside the state in eval mode, or use jit="auto".'
            )
        return func(*args, **kwargs)


class _Read(UnsupportedLossError):
    pass


def unwrapping(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """The loss, asking for the autograd engine if a library reads a value under torch.func.

    transformers and `one_hot` skip their checks of values on a stand-in, but don't know one that torch.func wraps.
    """

    def call(*args: Any) -> Any:
        try:
            return loss_fn(*args)
        except _Read as error:
            by_library = _IN_TORCH in str(error) or any(is_installed(own.filename) for own in _applied(error)[-1:])
            if by_library and internals.transform_level():
                raise NeedsAutograd("reads a value") from error
            raise

    return call


def _read(how: str) -> UnsupportedLossError:
    return _Read(
        f"Python reads a tensor's value there ({how}), and a trace has no values. Choose with torch.where instead of "
        '`if`, index with a 1-d tensor, join with torch.stack, and return tensors as aux. Or use jit="auto".'
    )


def _is_list_of_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(isinstance(x, Tensor) or _is_list_of_tensors(x) for x in data)


def _applied(error: Exception) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_applied(frame.filename) and frame.filename != "<string>"]  # make_fx's own


def _untraceable(error: Exception) -> RuntimeError:
    frames = _applied(error)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}: `{frames[-1].line}`" if frames else ""
    cause = str(error)
    if not isinstance(error, UnsupportedLossError):
        cause = (
            f"{first_line(error)}. A trace has shapes and no values, so "
            "nothing may branch on a value or take its shape from one: multiply by a mask or use torch.where instead "
            'of indexing with it. Or use jit="auto", which compiles the update alone.'
        )
    return RuntimeError(f"jit=True can't trace this step{where}. {cause}")
