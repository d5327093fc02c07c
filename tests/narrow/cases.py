"""Steps and leaves for narrow state. A leaf is narrow only from 4096 values."""

import torch

from ftrain import Policy, make_train_step, optim

from ..cases import linear

WIDTHS = [(24, 8), (16, 8), (32, 16), (24, 32)]


def policy(masters=24, slots=8, dtype=torch.bfloat16):
    return Policy(dtype, master_bits=masters, slot_bits=slots)


def narrow_step(spec=None, bits=(24, 8), dtype=torch.bfloat16, loss=linear, **options):
    return make_train_step(loss, spec or optim.adamw(0.01), policy(*bits, dtype), **{"jit": False} | options)


def leaves():
    """One with a ragged last row, one transposed, a vector, which has no half copy, and a small one."""
    return {"a": torch.randn(67, 70), "b": torch.randn(96, 64).t(), "v": torch.randn(4100), "s": torch.randn(3, 3)}


def updated(step, state, history, **keywords):
    for grads in history:
        state, _ = step.update(state, grads, **keywords)
    return state


def stored(state):
    """Copies of the weights' and slots' tensors as they are stored, without padding."""
    found = {}
    for group, by_key in state._current().flat_buffers.items():
        for key in by_key.keys() - {("", "half")}:
            for i, leaf in zip(group.leaf_ids, by_key[key].stored_leaves):
                found[i, key] = [tensor.clone() for tensor in getattr(leaf, "tensors", [leaf])]
    return [found[key] for key in sorted(found)]
