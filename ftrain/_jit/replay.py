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

MAX_GRAPHS = 4
"""How many sets of input addresses get a CUDA graph. A donated state has one set, and pure steps cycle among a few."""
_SYNCING_OPS = re.compile(
    r"_?(linalg_(?!vector_norm|cross)|cholesky|lu_|triangular_solve|geqrf|ormqr|ctc_|cudnn_ctc|hist)"
)
"""The operators that check their results on the host, or copy from the host."""


class _Recording(NamedTuple):
    launch: Callable[[], None]
    outputs: Sequence[Tensor]


class CudaGraphRunner:
    """Calls `function` through CUDA graphs where possible.

    A CUDA graph is tied to its tensors' addresses, and each replay overwrites the last one's outputs. So small inputs
    are copied into static buffers, and outputs are copied out. The inputs listed in `in_place` (the flat buffers and
    the frozen weights) are too large to copy. Each set of their addresses gets a graph, which is captured the second
    time that the set occurs. Other calls run `function` directly.
    """

    def __init__(self, function: Function, in_place: Sequence[int], device: torch.device) -> None:
        self.function, self.in_place, self.device = function, set(in_place), device
        self._static_inputs: dict[int, Tensor] = {}
        self._seen: list[tuple[int, ...]] = []
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._captures_left = MAX_GRAPHS
        self._stream_and_pool: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = tuple(inputs[k].data_ptr() for k in self.in_place)
        if addresses not in self._recordings and addresses in self._seen and self._captures_left:
            self._static_inputs = self._static_inputs or {
                k: _empty_like_strided(t) for k, t in enumerate(inputs) if k not in self.in_place
            }
            try:
                self._recordings[addresses] = self._record(
                    [self._static_inputs.get(k, t) for k, t in enumerate(inputs)]
                )
                self._captures_left -= 1
            except Exception as error:
                self._captures_left = 0
                warn(f"The step could not be recorded as a CUDA graph ({first_line(error)}), so it runs without one.")
        if (recording := self._recordings.get(addresses)) is None:
            self._seen = [*self._seen[-2 * MAX_GRAPHS :], addresses]
            return self.function(*inputs)
        _copy(list(self._static_inputs.values()), [inputs[k] for k in self._static_inputs])
        recording.launch()
        results = [torch.empty_like(output) for output in recording.outputs]
        _copy(results, recording.outputs)
        return results

    def _record(self, inputs: Sequence[Tensor]) -> _Recording:
        """Capture a CUDA graph, which runs no kernels. Replays never overlap, so all the graphs share a memory pool.

        `torch.cuda.graph` would also synchronize and empty the allocator's cache, which changes the addresses of later
        states.
        """
        with torch.cuda.device(self.device):
            self._stream_and_pool = self._stream_and_pool or (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
            graph, (stream, pool) = torch.cuda.CUDAGraph(), self._stream_and_pool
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
    """Whether all `inputs` are on one GPU and none is expanded, since an expanded tensor can't be copied into."""
    is_expanded = any(size > 1 and not stride for t in inputs for size, stride in zip(t.shape, t.stride()))
    return inputs[0].is_cuda and len({tensor.device for tensor in inputs}) == 1 and not is_expanded


def is_recordable(graph: torch.fx.Graph) -> bool:
    """Whether `graph` can be captured as a CUDA graph: it runs on one device, with no host sync.

    A replay repeats only the GPU's kernels, so a number drawn or computed on the CPU would keep its captured value.
    """
    devices = set()
    for node in graph.nodes:
        name, tags = getattr(node.target, "__name__", ""), getattr(node.target, "tags", ())
        if _SYNCING_OPS.match(name) or torch.Tag.cudagraph_unsafe in tags:
            return False
        is_literal = node.op == "get_attr" or name.startswith("lift_fresh")
        values = [value for value in tree.leaves(node.meta.get("val")) if isinstance(value, Tensor)]
        if node.users and not (is_literal and not any(value.ndim for value in values)):
            devices |= {value.device for value in values}
    return len(devices) <= 1


def _empty_like_strided(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy `sources` into `targets`, with one kernel launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        internals.copy_all(*zip(*(pair for pair in zip(targets, sources) if pair[0].dtype == dtype)))
