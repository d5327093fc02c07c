"""`History`: the numbers that the steps of a run reported."""

import importlib.util
import math
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import unknown
from .._base.interrupts import defer_sigint
from .._display.tables import Table, number
from .._interop.floats import Scalar, fetch, loss_name, scalars_of
from .skipped import skipped

FETCH_EVERY = 64
"""Steps between two synchronizations with the device."""


class History:
    """What `fit` returns: a row for each step, with the columns `step`, `epoch` and those of `to_floats(info)`.

    `history["loss"]` is a column, as a NumPy array, and `len(history)` the number of steps.
    """

    def __init__(self) -> None:
        self.interrupted = False
        """Whether a Ctrl-C ended the run."""
        self._columns: dict[str, array[float]] = {"step": array("d"), "epoch": array("d")}
        """The fetched values by name. A column is shorter than the rest if the last steps had no value for it."""
        self._pending: list[dict[str, Scalar]] = []
        self._losses: dict[str, None] = {}
        """The prefix of each loss's column names, as an ordered set."""
        self._is_on_host, self._skips = True, 0

    def __len__(self) -> int:
        return len(self._columns["step"]) + len(self._pending)

    def __contains__(self, name: object) -> bool:
        self._fetch()
        return name in self._columns

    __iter__ = None

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self:
            raise KeyError(str(unknown("column", name, self._columns)))
        values = np.full(len(self), np.nan)
        values[: len(self._columns[name])] = self._columns[name]
        if name in ("step", "epoch") or self._is_field(name, "skipped_in_a_row"):
            return np.nan_to_num(values).astype(np.int64)
        return values == 1 if self._is_field(name, "applied", "found_inf") else values

    def table(self) -> dict[str, NDArray[Any]]:
        """The columns by name, as `pandas.DataFrame` takes them. A step that had no value has NaN."""
        self._fetch()
        return {name: self[name] for name in self._columns}

    def plot(self, figure: Any = None) -> Any:
        """A matplotlib figure of the loss, the loss scale with its skips, the gradient norm and the learning rates.

        Args:
            figure: The figure to draw in, such as `plt.figure()` before `plt.show()`. The default is a new one, which a
                notebook shows as a cell's value.
        """
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("history.plot() needs matplotlib: pip install matplotlib. history.table() does not.")
        from .plot import draw

        return draw(self.table(), list(self._losses), figure)

    def __repr__(self) -> str:
        return str(self._summary())

    def _repr_html_(self) -> str:
        return self._summary().html()

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return vars(self)

    def _record(self, step: int, epoch: int, info: Any) -> None:
        row = scalars_of(info)
        for prefix in [f"{loss_name(key)}/" for key in info] if isinstance(info, Mapping) else [""]:
            self._losses[prefix] = None
            row = {f"{prefix}loss": math.nan} | row if f"{prefix}loss" not in row else row
        for name, value in row.items():
            if isinstance(value, Tensor):
                self._is_on_host &= value.is_cpu
                if "aux" in name:  # it may be a view of something large, or be written to later
                    row[name] = value.clone()
        self._pending.append({"step": step, "epoch": epoch} | row)
        if len(self._pending) >= FETCH_EVERY:
            self._fetch()

    def _fetch(self) -> None:
        if not self._pending:
            return
        with defer_sigint():
            values = iter(fetch([value for row in self._pending for value in row.values()]))
            for k, row in enumerate(self._pending, len(self._columns["step"])):
                for name, value in zip(row, values):
                    column = self._columns.setdefault(name, array("d"))
                    column.extend([math.nan] * (k - len(column)) + [value])
                    row[name] = value
                self._skips += sum(bool(skipped(row, prefix)) for prefix in self._losses if f"{prefix}applied" in row)
            self._pending.clear()

    def _latest(self) -> tuple[dict[str, float], int]:
        """Each loss's last value and the number of skipped steps, as far as is known without a device sync."""
        if self._is_on_host:
            self._fetch()
        recent = {f"{p}loss": self._columns.get(f"{p}loss", array("d"))[-FETCH_EVERY:] for p in self._losses}
        found = {name: [value for value in values if not math.isnan(value)] for name, values in recent.items()}
        return {name: values[-1] for name, values in found.items() if values}, self._skips

    def _is_field(self, name: str, *fields: str) -> bool:
        return any(name == prefix + field for prefix in self._losses for field in fields)

    def _summary(self) -> Table:
        rows = []
        for prefix in self._losses:
            loss = self[f"{prefix}loss"]
            ends = map(number, finite[[0, -1]]) if len(finite := loss[np.isfinite(loss)]) else ("", "")
            counts = (f"{flags.sum():,}" for flags in (self[f"{prefix}applied"], skipped(self, prefix)))
            rows.append((f"{prefix}loss", *ends, *counts, number(self[f"{prefix}loss_scale"][-1])))
        columns = ("column", "first", "last", "applied", "skipped", "last scale")
        title = f"History of {len(self):,} step{'s' * (len(self) != 1)}{', interrupted' * self.interrupted}"
        return Table(title, columns, rows, numeric=columns[1:])
