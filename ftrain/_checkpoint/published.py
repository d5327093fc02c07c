"""Reads an ordinary safetensors file of weights, as if it were a checkpoint that holds nothing else."""

from math import prod
from typing import Any

from .._base.errors import listing, warn
from .._state.packed import PackedState
from .container import CODES, METADATA, Reader, Stored, dtype_name
from .description import buffer_names
from .names import Names
from .values import fingerprint, read_tensor

_DTYPES = {code: dtype for dtype, code in CODES.items()}


class PublishedReader(Reader):
    """Such a file has no checksums. Its `description` is made by `describe_like`."""

    def _describe(self, table: dict[str, Any], start: int, size: int) -> None:
        table.pop(METADATA, None)
        for key, entry in table.items():
            try:
                dtype, shape, (first, last) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
                are_sizes = all(type(n) is int and n >= 0 for n in (*shape, first, last))
            except (KeyError, TypeError, ValueError):
                raise self._damaged(f"describes {key!r} in a way, or with a dtype, that ftrain can't read") from None
            if not are_sizes or last - first != prod(shape) * dtype.itemsize:
                raise self._damaged(f"has been altered: its header misdescribes {key!r}")
            if start + last > size:
                raise self._damaged(f"is truncated: it has {size:,} bytes, and lacks {key!r}")
            self.tensors[key] = Stored(dtype, shape, None, start + first)

    def describe_like(self, like: PackedState, names: Names, takes_all: bool) -> None:
        """Take a tensor for a weight or a buffer as `like` has one of its name. A tied one may be under any name."""
        keys = {names(key): key for key in self.tensors}
        self.description = {"weights": [], "buffers": []}
        dtypes = {path: leaf.dtype for path, leaf in zip(like.layout.paths, like.layout.leaves)}
        for field, all_paths in (("weights", like.layout.model.index.names), ("buffers", buffer_names(like).values())):
            for paths in all_paths:
                nodes = [{"type": "tensor", "key": keys.pop(path)} for path in paths if path in keys]
                if len(nodes) > 1 and len({fingerprint(read_tensor(self, node)) for node in nodes}) > 1:
                    raise ValueError(f"{listing(paths)} are tied in `like`, and differ in {self.path}. Untie them.")
                if nodes:
                    stored = self.tensors[nodes[0]["key"]]
                    is_float8 = stored.dtype.is_floating_point and stored.dtype.itemsize == 1
                    if is_float8 and dtypes.get(paths[0], stored.dtype) != stored.dtype:
                        raise ValueError(
                            f"{self.path} has {paths[0]!r} in {stored.dtype}, which means nothing without its scale. "
                            "Load it with the library that quantized it, before step.init."
                        )
                    facts = {"dtype": dtype_name(stored.dtype), "shape": stored.shape, "half": None, "changed": False}
                    self.description[field].append({"names": list(paths), "value": nodes[0], **facts})
        if keys and takes_all and len(self.description["weights"]) == len(dtypes):
            warn(f"{self.path} also holds {listing(keys.values())}, which `like` lacks. Is it the same model?")
