"""Runs a compiled step as a CUDA graph, which launches all its kernels in one call."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.errors import first_line, warn

Function: TypeAlias = Callable[..., Sequence[Tensor]]

MOST = 4
"""The sets of addresses to keep a graph for. A donated state has one, and pure ones take turns among a few."""
_WAITING = re.compile(r"_?(linalg_(?!vector_norm|cross)|cholesky|lu_|triangular_solve|geqrf|ormqr|ctc_|cudnn_ctc|hist)")
"""The operators that check their results on the host, or copy from it."""


class _Recording(NamedTuple):
    launch: Callable[[], None]
    outputs: Sequence[Tensor]


class Replay:
    """A graph is tied to the addresses of its tensors, and its next launch overwrites its results.

    So the small inputs are copied to fixed places and the results are copied out. The inputs that are `in_place`, the
    packed buffers and the frozen weights, are too large for that: there is a graph for each set of their addresses,
    recorded when that set comes up a second time. Any other call runs the function itself.
    """

    def __init__(self, function: Function, in_place: Sequence[int], device: torch.device) -> None:
        self.function, self.in_place, self.device = function, set(in_place), device
        self._fixed: dict[int, Tensor] = {}
        self._seen: list[tuple[int, ...]] = []
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._left = MOST
        self._place: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = tuple(inputs[k].data_ptr() for k in self.in_place)
        if addresses not in self._recordings and addresses in self._seen and self._left:
            self._fixed = self._fixed or {k: _twin(t) for k, t in enumerate(inputs) if k not in self.in_place}
            try:
                self._recordings[addresses] = self._record([self._fixed.get(k, t) for k, t in enumerate(inputs)])
                self._left -= 1
            except Exception as error:
                self._left = 0
                warn(f"The step could not be recorded as a CUDA graph ({first_line(error)}), so it runs without one.")
        if (recording := self._recordings.get(addresses)) is None:
            self._seen = [*self._seen[-2 * MOST :], addresses]
            return self.function(*inputs)
        _copy(list(self._fixed.values()), [inputs[k] for k in self._fixed])
        recording.launch()
        results = [torch.empty_like(output) for output in recording.outputs]
        _copy(results, recording.outputs)
        return results

    def _record(self, inputs: Sequence[Tensor]) -> _Recording:
        """Recording runs nothing. One launch is over before the next begins, so the graphs share their memory.

        `torch.cuda.graph` would also wait for the device and empty the allocator, which moves the next states.
        """
        with torch.cuda.device(self.device):
            self._place = self._place or (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
            graph, (stream, pool) = torch.cuda.CUDAGraph(), self._place
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self.function(*inputs)
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        return _Recording(graph.replay, outputs)


def can_replay(inputs: Sequence[Tensor]) -> bool:
    """Whether they are all on one GPU, and no two elements of one share an address, so that it can be copied to."""
    is_expanded = any(size > 1 and not stride for t in inputs for size, stride in zip(t.shape, t.stride()))
    return inputs[0].is_cuda and len({tensor.device for tensor in inputs}) == 1 and not is_expanded


def is_recordable(graph: torch.fx.Graph) -> bool:
    """Whether all its work is on one device, and none of it waits.

    A replay repeats only the GPU's part, so a number that was drawn or computed on the CPU would stay as recorded.
    """
    devices = set()
    for node in graph.nodes:
        name, tags = getattr(node.target, "__name__", ""), getattr(node.target, "tags", ())
        if _WAITING.match(name) or torch.Tag.cudagraph_unsafe in tags:
            return False
        is_literal = node.op == "get_attr" or name.startswith("lift_fresh")
        values = [value for value in tree.leaves(node.meta.get("val")) if isinstance(value, Tensor)]
        if node.users and not (is_literal and not any(value.ndim for value in values)):
            devices |= {value.device for value in values}
    return len(devices) <= 1


def _twin(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        internals.copy_all(*zip(*(pair for pair in zip(targets, sources) if pair[0].dtype == dtype)))
