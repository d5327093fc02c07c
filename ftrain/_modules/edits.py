"""Detects changes of `requires_grad` after `init`, which the state ignores, so that the step can warn."""

import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

_latest: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
"""For each module, the token of the last `init` that read it."""


class Reading:
    """A snapshot of the parameters' `requires_grad` flags at `init`.

    It holds no reference to a parameter, and a copied or unpickled snapshot never causes a warning.
    """

    def __init__(self, modules: Sequence[nn.Module], params: Mapping[int, Tensor]) -> None:
        self._token = object()
        self._flags = {i: (id(param), param.requires_grad) for i, param in params.items()}
        _latest.update(dict.fromkeys(modules, self._token))

    def is_latest(self, module: nn.Module) -> bool:
        """Whether this is the last `init` that read `module`. If not, edits were meant for a later state."""
        return _latest.get(module) is self._token

    def toggled(self, params: Mapping[int, Tensor]) -> list[int]:
        """The ids of the leaves whose `requires_grad` has changed. Each is reported only once.

        Tensors swapped into the module during a loss or by `bind` are ignored.
        """
        flags = self._flags
        found = [i for i, param in params.items() if flags.get(i) == (id(param), not param.requires_grad)]
        for i in found:
            del flags[i]
        return found
