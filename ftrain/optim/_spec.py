"""`Spec`: the base class of everything in `ftrain.optim`."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from .. import tree
from .._base.errors import describe
from .._display.short_repr import or_apology, short_repr
from .._display.tables import Table
from .._optim_core.hyper import Declared, check_hyper, declared_fields
from .._optim_core.resolved import ResolvedSpec
from . import _protocol, _summary


@dataclass(frozen=True)
class Spec(ABC):
    """The description of an optimizer. Give it to `make_train_step`, or use it alone as in optax.

    Examples:
        >>> spec, params = optim.sgd(0.5), {"w": torch.ones(2)}
        >>> updates, opt_state = spec.update({"w": torch.ones(2)}, spec.init(params), params)
        >>> optim.apply_updates(params, updates)
        {'w': tensor([0.5000, 0.5000])}
    """

    _has_plain_repr: ClassVar[bool] = True
    """Whether the class uses `Spec.__repr__`, which lists the fields."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Stop `@dataclass` from generating a repr, which would spell out a selector of thousands of leaves."""
        super().__init_subclass__(**kwargs)
        cls._has_plain_repr = cls.__repr__ is Spec.__repr__
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        if any(isinstance(value, dataclasses.Field) for value in vars(type(self)).values()):
            raise TypeError(f"{type(self).__name__} declares fields. Decorate it with @dataclass(frozen=True).")
        for name, declared in declared_fields(self).items():
            check_hyper(declared, declared.value)
            if declared.length:
                object.__setattr__(self, name, tuple(declared.value))
        for field in dataclasses.fields(self):
            if field.type in (bool, "bool"):
                if (flag := getattr(self, field.name)) not in (True, False):
                    raise TypeError(f"{type(self).__name__}'s {field.name} must be True or False, not {flag!r}.")
                object.__setattr__(self, field.name, bool(flag))

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached properties out of pickles and copies."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        shown = {
            name: repr(v) if isinstance(v, Spec) else short_repr(v) for name, v in _summary.arguments(self).items()
        }
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in shown.items())})"

    def __str__(self) -> str:
        return str(_table(self)) if _is_composite(self) else repr(self)

    def _repr_html_(self) -> str:
        return _table(self).html()

    def init(self, params: Any) -> dict[str, dict[str, Any]]:
        """Return the initial optimizer state for a pytree of tensors, keyed by partition, slot and path."""
        return _protocol.init(self._resolved, params)

    def update(
        self, grads: Any, opt_state: Mapping[str, Any], params: Any, **extra: Any
    ) -> tuple[Any, dict[str, dict[str, Any]]]:
        """Return the updates to add to `params`, and the next optimizer state. No argument is modified.

        `extra` may hold `active` and `hyper`, as a step takes them, and hyperparameters by name. As in optax, other
        keywords are ignored, and no update is skipped: a non-finite gradient gives a non-finite update.
        """
        return _protocol.update(self._resolved, grads, opt_state, params, extra)

    @cached_property
    def _hyperparameters(self) -> dict[str, Declared]:
        return declared_fields(self)

    def _check_override(self, name: str, value: Any) -> None:  # noqa: B027
        """Raise an error for a value in `hyper=` that this spec can't use, such as one that needs a missing slot."""

    @cached_property
    def _resolved(self) -> ResolvedSpec:
        return self._resolve()

    @abstractmethod
    def _resolve(self) -> ResolvedSpec: ...


def _is_composite(spec: Spec) -> bool:
    return any(isinstance(leaf, Spec) for leaf in tree.leaves(_summary.arguments(spec)))


def _table(spec: Spec) -> Table:
    name = type(spec).__name__
    if _is_composite(spec):
        return or_apology(spec, lambda: [_summary.table(name, spec._resolved)])[0]
    if not spec._has_plain_repr:
        return Table(short_repr(spec))
    return Table(name, rows=[(field, short_repr(value)) for field, value in _summary.arguments(spec).items()])


def resolve_spec(spec: Any, where: str) -> ResolvedSpec:
    """Check that the user's argument is a spec, and resolve it. `where` names the argument in errors."""
    if isinstance(spec, type) and issubclass(spec, Spec):
        raise TypeError(f"{where} is the class optim.{spec.__name__}. Call it: optim.{spec.__name__}(...).")
    if not isinstance(spec, Spec):
        raise TypeError(
            f"{where} must be a spec from ftrain.optim, such as optim.adamw(3e-4), not {describe(spec)}. For a "
            "torch.optim class, use optim.from_torch(cls, ...)."
        )
    return spec._resolved
