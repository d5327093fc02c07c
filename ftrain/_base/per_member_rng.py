"""Gives each member of a stack of states, under vmap, the random numbers that it would draw by itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from . import internals
from .generators import TorchGenerators, fold_in
from .modes import NO_CONTEXT
from .tensors import CPU

_is_drawing: ContextVar[bool] = ContextVar("drawing for one member", default=False)


def per_member_rng(*parts: Any) -> AbstractContextManager[Any]:
    """A context in which each member draws from `fold_in` of its own values of `parts`.

    It does nothing unless the members are those of the outermost vmap that has `randomness="different"`.
    """
    stacked = [k for k, part in enumerate(parts) if isinstance(part, Tensor) and internals.vmaps_over(part)]
    if not stacked or any(internals.vmaps_over(parts[k]) != internals.independent_vmaps()[:1] for k in stacked):
        return NO_CONTEXT
    with internals.outside_transforms():
        members = zip(*(torch.func.debug_unwrap(parts[k]).tolist() for k in stacked))
    by_member = [dict(zip(stacked, values)) for values in members]
    return _PerMemberRng([fold_in(*(values.get(k, part) for k, part in enumerate(parts))) for values in by_member])


class _PerMemberRng(internals.DispatchMode):
    """Below vmap, a random kernel is called once, with the members first. This calls it for each member in turn."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self.seeds = seeds
        self.states: dict[tuple[int, torch.device], Tensor] = {}
        self.turns = cycle(range(len(seeds)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _draws(func) or kwargs.get("generator") is not None or _is_drawing.get():
            return func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        device = next((arg.device for arg in args if isinstance(arg, Tensor)), kwargs.get("device") or CPU)
        if name == "randperm":  # vmap itself calls randperm for each member
            with self._drawing_for(next(self.turns), device):
                return func(*args, **kwargs)
        results = []
        for member in range(len(self.seeds)):
            with self._drawing_for(member, device):
                results.append(func(*self._share(member, args), **kwargs))
        if name.endswith("_"):
            return args[0]
        return torch.cat(results) if isinstance(results[0], Tensor) else tuple(map(torch.cat, zip(*results)))

    def _share(self, member: int, args: Sequence[Any]) -> list[Any]:
        """One member's part of the tensors and sizes. A tensor of lower rank is broadcast to all."""
        count, rank = len(self.seeds), max((arg.ndim for arg in args if isinstance(arg, Tensor)), default=0)

        def share(arg: Any) -> Any:
            if isinstance(arg, Tensor) and arg.ndim == rank and len(arg) >= count:
                rows = len(arg) // count
                return arg[member * rows : (member + 1) * rows]
            return [arg[0] // count, *arg[1:]] if isinstance(arg, list) else arg

        return list(map(share, args))

    @contextmanager
    def _drawing_for(self, member: int, device: torch.device) -> Iterator[None]:
        """Not every kernel takes a generator, so the member's state is loaded into the device's default one."""
        key = (member, torch.empty(0, device=device).device)
        generators = TorchGenerators([device])
        if key not in self.states:
            self.states[key] = torch.Generator(device).manual_seed(self.seeds[member]).get_state()
        token = _is_drawing.set(True)
        try:
            generators.set_state([*generators.get_state()[:-1], self.states[key]])
            yield
            self.states[key] = generators.get_state()[-1]
        finally:
            _is_drawing.reset(token)


def _draws(func: Any) -> bool:
    """Fused attention and RNN kernels are left to the shared generator: their results aren't laid out by member."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
    return is_random and "attention" not in func.__name__ and "rnn" not in func.__name__
