"""The mutable attributes in a checkpoint. The other files here see a state without them."""

from collections.abc import Collection
from functools import partial

from .._base.errors import listing
from .._base.paths import join
from .._modules.mutable_value import MutableValue, attributes_among
from .._state.packed import PackedState
from .container import Reader
from .values import Encoder, Node, decode, read_tensor


def without_attributes(packed: PackedState) -> PackedState:
    held = attributes_among(packed.buffers)
    return packed.replace(buffers={path: buffer for path, buffer in packed.buffers.items() if path not in held})


def encode_attributes(encoder: Encoder, packed: PackedState) -> dict[str, Node]:
    held = attributes_among(packed.buffers).items()
    return {path: encoder.value(attribute.value(), path, packed.scalar_device) for path, attribute in held}


def read_attributes(reader: Reader, like: PackedState, buffers: Collection[str] | None) -> dict[str, MutableValue]:
    """All the saved attributes, or given the paths of the `buffers` to load, those of `like` mixed with saved ones.

    An attribute may say what its module's buffers hold, so it is loaded if they all are. Otherwise it is left alone, as
    `load_state_dict` leaves it.
    """
    model, saved, kept = like.layout.model, reader.description.get("attributes", {}), {}
    if buffers is not None:
        names = {site.path: [join(site.path, name) for name in site.buffer_names] for site in model.sites}
        owners = {path.rpartition(".")[0] for path in buffers}
        owners = {owner for owner in owners if all(p in buffers or p not in like.buffers for p in names[owner])}
        saved = {path: node for path, node in saved.items() if path.rpartition(".")[0] in owners}
        kept = {p: value for p, value in attributes_among(like.buffers).items() if p.rpartition(".")[0] not in owners}
    if strays := [path for path in saved if path.rpartition(".")[0] not in model.positions]:
        raise ValueError(
            f"{reader.path} holds the mutable attribute {listing(strays)}, and `like` has no such module. Build `like` "
            "from the model that was saved, or select what fits with only_weights=."
        )
    read = partial(read_tensor, reader, device=like.scalar_device)
    return kept | {path: MutableValue.of(decode(node, read), path) for path, node in saved.items()}
