"""Notices the edits of a module after `init` that its state ignores."""

import weakref
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from .._base import internals

_latest: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
"""For each module, the token of the last `init` that read it."""


class Reading:
    """The modules' parameters as one `init` found them. It holds none of them, and a copy of it never warns."""

    def __init__(self, modules: Sequence[nn.Module], params: Mapping[int, Tensor]) -> None:
        self._token = object()
        self._flags = {i: (id(param), param.requires_grad) for i, param in params.items()}
        self._writes = {i: (id(param), internals.writes(param)) for i, param in params.items()}
        _latest.update(dict.fromkeys(modules, self._token))

    def is_latest(self, module: nn.Module) -> bool:
        """If not, a change was made for the sake of a later state."""
        return _latest.get(module) is self._token

    def toggled(self, params: Mapping[int, Tensor]) -> list[int]:
        """Those whose `requires_grad` has changed, each once. The stand-ins in a loss or in `bind` don't count."""
        flags = self._flags
        found = [i for i, param in params.items() if flags.get(i) == (id(param), not param.requires_grad)]
        for i in found:
            del flags[i]
        return found

    @property
    def may_be_loaded(self) -> bool:
        """False once `loaded` has looked."""
        return bool(self._writes)

    def loaded(self, own: Callable[[int], Tensor]) -> list[int]:
        """Those that were written once, as `load_state_dict` does and training doesn't. Only the first call looks."""
        writes, self._writes = self._writes, {}
        params = {i: own(i) for i in writes}
        return [i for i, p in params.items() if writes[i] == (id(p), internals.writes(p) - 1) and p.grad is None]
