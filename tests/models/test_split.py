"""`Microbatches.split` cuts what has rows, shares what has none, and refuses the rest."""

import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from types import MappingProxyType

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from ftrain import Microbatches

Pair = namedtuple("Pair", "x y")
X, Y = torch.arange(6).view(3, 2), torch.arange(3)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object


@dataclasses.dataclass
class Derived:
    x: object

    def __post_init__(self):
        self.y = self.x[:, 0] // 2


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@given(st.integers(1, 20), st.integers(1, 25))
def test_the_parts_are_nearly_one_size_and_make_up_the_batch(rows, n):
    parts = list(Microbatches.split(torch.arange(rows), n))
    assert len(parts) == min(rows, n)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert torch.cat(parts).tolist() == list(range(rows))


@pytest.mark.parametrize(
    ("batch", "read"),
    [
        ((X, Y), tuple),
        ([X, Y], tuple),
        (Pair(X, Y), lambda part: (part.x, part.y)),
        (Record(X, Y), lambda part: (part.x, part.y)),
        (Derived(X), lambda part: (part.x, part.y)),
        (Attributes(x=X, y=Y), lambda part: (part.x, part["y"])),
        (OrderedDict(x=X, y=Y), lambda part: part.values()),
        (UserDict(x=X, y=Y), lambda part: part.values()),
        ({"x": {"deep": (X.numpy(),)}, "y": [0, 1, 2]}, lambda part: (part["x"]["deep"][0], part["y"])),
        ({"x": X.tolist(), "y": list(Y)}, lambda part: part.values()),
        ({"x": X, "y": [Record(k, "") for k in range(3)]}, lambda part: (part["x"], [row.x for row in part["y"]])),
        ((X, ("0", "1", "2")), lambda part: (part[0], [int(name) for name in part[1]])),
    ],
)
def test_containers_keep_their_class(batch, read):
    parts = list(Microbatches.split(batch, 2))
    assert [type(part) for part in parts] == [type(batch)] * 2
    columns = [[torch.as_tensor(column).tolist() for column in read(part)] for part in parts]
    assert columns == [[[[0, 1], [2, 3]], [0, 1]], [[[4, 5]], [2]]]
    assert [len(column) for column in read(batch)] == [3, 3]


def test_what_has_no_rows_goes_to_every_part():
    shared = {"task": "sum", "mask": None, "heat": 0.5, "epoch": torch.tensor(2), "extras": []}
    for part in Microbatches.split(MappingProxyType({"x": X, **shared}), 3):
        assert len(part.pop("x")) == 1
        assert part == shared


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": X, "mask": torch.ones(2, 2)}, r"'batch.x' has 3, 'batch.mask' has 2"),
        ({"x": X, "names": ["a", "b"]}, r"'batch.names' has 2"),
        ([torch.ones(2), torch.ones(5)], r"'batch.0' has 2, 'batch.1' has 5"),
        ({"x": X, "size": (3, 2, 1)}, r"'batch.size' is a tuple of plain values"),
        ({"x": X, "graph": object()}, r"'batch.graph' is .*rows are unknown"),
        (pack_sequence([torch.ones(4)]), "PackedSequence"),
        ({"heat": 0.5}, "it has none"),
        (torch.ones(0, 2), "has 0"),
    ],
)
def test_ambiguous_rows_are_refused(batch, message):
    with pytest.raises(ValueError, match=rf"{message}.*cut the batch yourself"):
        Microbatches.split(batch, 2)


@pytest.mark.parametrize("n", [0, -1, 1.5, True, None])
def test_a_bad_count_is_refused(n):
    with pytest.raises(ValueError, match="n must be a whole number"):
        Microbatches.split(X, n)


def test_one_batch_or_none_in_place_of_a_list_is_refused():
    for batch in (X, {"x": X}):
        with pytest.raises(TypeError, match=r"Microbatches.split\(batch, n\)"):
            Microbatches(batch)
    with pytest.raises(ValueError, match="at least one"):
        Microbatches([])


def test_a_device_and_a_dtype_go_to_every_part():
    parts = Microbatches.split({"x": torch.ones(4), "device": torch.device("cpu"), "dtype": torch.half}, 2)
    assert [(len(part["x"]), part["device"].type, part["dtype"]) for part in parts] == [(2, "cpu", torch.half)] * 2
