"""One call of the user's loss: what it is given, what it may return, and what it leaves behind."""

import math
import operator
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._base import compiler_internals, internals
from .._base.containers import is_plain_record, map_arguments, map_tensors, tensors_in
from .._base.errors import describe, listing, warn
from .._base.generators import TorchGenerators
from .._base.interrupts import interruptible
from .._base.modes import NO_CONTEXT, is_differentiating, is_tracing, is_transformed
from .._base.precision import Policy, autocast
from .._base.profiling import phase
from .._base.tensors import HALF_DTYPES, address
from .._modules.attributes import PassReport
from .._modules.binding import Binding
from .._modules.mutable import Mutable
from .._modules.mutable_value import Buffers
from .._state.half_leaves import half_leaves
from .._state.layout import LossKey
from .._state.packed import PackedState
from .buffers import next_buffers, private_buffers, refuse_changed_buffers, were_moved
from .data_flow import DataFlow, warn_of_stored_results
from .emulation import needs_emulation
from .errors import NeedsAutograd, original_was_used
from .guard import Guard
from .inputs import Inputs
from .kept_tensors import KeptTensors
from .keywords import with_keywords
from .leaves import ConstantCache, LeafMaker
from .loss_value import read_loss
from .masters import Masters
from .second_order import SecondOrder
from .shared_input import SharedInput
from .upcast import Upcast
from .weight_check import FrozenRows, snapshot_cost

_THREADS = ("threading.py", "thread.py", "pool.py")
"""The files of the standard library through which an error comes from another thread."""
_layout = operator.attrgetter("layout")


class LossOutput(NamedTuple):
    loss: Tensor | None
    aux: Any
    grads: dict[int, Tensor]
    """Of the leaves that were reached, by id, multiplied by the loss scale."""
    buffers: Buffers
    happened: Tensor | None = None
    """A 0-d bool tensor that is false if the update must be dropped. None where the host already knows."""


class ForwardPlan:
    """What one loss's forward passes have in common, for states of one layout on one set of devices."""

    def __init__(
        self,
        packed: PackedState,
        key: LossKey,
        partitions: Collection[str],
        policy: Policy,
        mutable: Mutable,
        has_own_precision: bool,
    ) -> None:
        self.key, self.mutable = key, mutable
        self.compute, self.is_half = policy.compute, policy.compute in HALF_DTYPES
        self.half_leaf_ids = [i for group in packed.flat_buffers if group.half for i in group.leaf_ids]
        if has_own_precision:
            self.half_leaf_ids = sorted(half_leaves(policy, packed.layout, packed.weights()))
        self.generators = TorchGenerators(packed.devices)
        self.device_types = {device.type for device in set(packed.devices)}
        self.emulates = needs_emulation(policy, [group.device for group in packed.flat_buffers])
        self.snapshot_cost = math.inf if self.is_half else snapshot_cost(packed)
        self.frozen_rows = FrozenRows()
        self.needs_guard: bool | None = None
        """Whether the autograd engine runs the forward pass under the guard. None until a first pass has shown."""
        self.has_custom_backward = False
        """Whether the last graph had a custom `autograd.Function`, as a `torch.compile`d region is."""
        self.follows_data = True
        """Whether the next pass is the first, in which most caches are built."""
        self.has_node_hooks: bool | None = None
        """Whether the loss hooks a leaf's accumulator node, which only `backward()` runs. None until a first pass."""
        self.watched_passes = 0
        """How many backward passes were watched for an injected auxiliary loss."""
        self.meets_inference_tensors = False
        """Whether the loss has used a tensor made in inference mode, which autograd can't save as it is."""
        self.edits_large_inputs: bool | None = None
        """Whether the first pass wrote to a large argument or attribute. None until then."""
        self.moves_buffers: bool | None = None
        """Whether the first pass wrote to a buffer or replaced one. None until then."""
        self.tracks_all = False
        """Whether every trained leaf requires grad, since the loss takes an inner derivative by another loss's."""
        self.has_compiled_code = any(
            compiler_internals.compiled_call(site.module) for site in packed.layout.model.sites
        )
        """Whether part of the loss is `torch.compile`d. Other function modes, or other leaves that require grad, would
        compile it again. So every pass has the guard, and tracks the leaves of the loss's inactive partitions too."""
        self._trained, self._own = list(packed.layout.partitions_of), packed.layout.union(partitions)

    def tracked(self, wrt: Sequence[int]) -> Sequence[int]:
        """The ids of the leaves that require grad in a pass that is differentiated for `wrt`."""
        return self._trained if self.tracks_all else self._own if self.has_compiled_code and self._own else wrt


class Forward:
    """A context that keeps the modules bound until it ends, since a backward pass may run them again.

    The engine makes the leaves to differentiate, and calls `bind`, `call` and, after the backward pass, `finish`.
    """

    is_shared_pass = False

    def __init__(
        self,
        plan: ForwardPlan,
        loss_fn: Callable[..., Any],
        args: Sequence[Any],
        packed: PackedState,
        buffers: Buffers,
        shared: SharedInput | None,
        kept: KeptTensors | None,
    ) -> None:
        self.shared, self.kept = shared, kept
        self.plan, self.loss_fn, self.args, self.packed, self.old_buffers = plan, loss_fn, args, packed, buffers
        self.model = packed.layout.model
        self.binding = Binding(self.model)
        self.inputs: Inputs | None = None
        self._data_flow: DataFlow | None = None

    def __enter__(self) -> Self:
        self.parameters = self.binding.__enter__().replacements.parameters
        self.is_eager = not is_transformed() and not is_tracing()
        self.keeps_graph = not self.is_eager and is_differentiating()
        """Whether the gradients will be differentiated in turn."""
        self.leaves = LeafMaker(self.packed, self.parameters, self.plan.is_half, self.is_eager)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.binding.__exit__(*exception)
        if self.inputs and self.inputs.borrowed:
            self.inputs.restore()

    def bind(
        self,
        weights: Sequence[Tensor],
        wrt: Mapping[int, Tensor],
        *,
        for_autograd: bool,
        cache: ConstantCache | None = None,
    ) -> Inputs:
        """Give the modules `weights`, with the tensors in `wrt` for the leaves to differentiate."""
        buffers, self.wrt = self.old_buffers, wrt
        if mutable := self.packed.layout.mutable:
            paths = {i: self.model.index.paths[i] for i in mutable}
            self.old_buffers = {path: weights[i] for i, path in paths.items()} | buffers
            buffers = {path: buffer for path, buffer in buffers.items() if path not in paths.values()}
            weights = [self.old_buffers[paths[i]].clone() if i in paths else w for i, w in enumerate(weights)]
        self.weights = self.protected = self.leaves.complete(weights, wrt, cache)
        """The leaves that the loss gets, and the same with the state's own tensor for each mutable one."""
        if mutable:
            self.protected = [self.packed.frozen[i] if i in paths else w for i, w in enumerate(self.weights)]
        self.upcast = None
        if self.plan.is_half:
            self.upcast = Upcast(self.weights, Masters(self.packed, self.weights, self.plan.half_leaf_ids))
        self.inputs = inputs = Inputs(
            for_autograd, self.leaves.upcast_dtypes, self.plan.edits_large_inputs is not False
        )
        self._args = map_arguments(inputs.argument, self.args)
        self._buffers = (
            private_buffers(buffers, self.model, self.leaves, [*self.weights, *inputs.borrowed]) if buffers else {}
        )
        self._params = self.binding.bind(
            self.weights, self._buffers, inputs.attribute, self.plan if self.is_eager else True
        )
        return inputs

    def call(self, guard: Guard | None) -> tuple[Tensor | None, Any]:
        """Run the loss, in grad mode. Returns the loss, in float32 at least, and `aux`."""
        plan, second_order = self.plan, NO_CONTEXT if not self.keeps_graph else SecondOrder()
        precision = autocast(plan.compute, plan.device_types) if plan.is_half else NO_CONTEXT
        loss_fn, args = with_keywords(self.loss_fn, self._args)
        shared = [self.shared.argument] if self.shared else []
        if guard and plan.follows_data and (self.model.sites or any(map(is_plain_record, self.args))):
            self._data_flow = DataFlow(self.weights, [*tensors_in(self._args), *tensors_in(shared, objects=True)])
        if self.kept:
            given, reached = tensors_in(shared, objects=True), self.shared.reached if self.shared else ()
            self.kept.begin_pass(self.weights, self._buffers, self._args, given, reached, self.is_shared_pass)
        if guard and (self._data_flow or self.kept):
            guard.observers = list(filter(None, [self._data_flow, self.kept]))
            looked_at_all, guard.looks_at_all = guard.looks_at_all, True
        try:
            with (
                phase("forward"),
                self.kept.watching_compiled(self.binding) if self.kept else NO_CONTEXT,
                precision,
                guard or NO_CONTEXT,
                second_order,
            ):
                result = interruptible(loss_fn, self._params, *shared, *args)
        except RuntimeError as error:
            _explain_threads(error, plan.is_half)
            raise
        plan.follows_data &= not guard
        if self.upcast:
            self.upcast.casts.clear()
        if guard and guard.observers:
            guard.observers, guard.looks_at_all = (), looked_at_all
        if not torch.is_grad_enabled():  # the loss left it off. The engine puts the caller's mode back
            torch.set_grad_enabled(True)
        if guard and guard.pending_error:
            raise guard.pending_error
        loss, aux = self.read_result(result)
        if self.kept and loss is not None:
            self.kept.check(self.plan.key, loss)
        return loss, aux

    def read_result(self, result: Any) -> tuple[Tensor | None, Any]:
        return read_loss(result, self.packed.scalar_device)

    def finish(self, loss: Tensor | None, aux: Any, grads: dict[int, Tensor], keeps_buffers: bool) -> LossOutput:
        """Collect the results, cut from the graph and sharing no memory with the state."""
        assert self.inputs is not None
        if self.inputs.borrowed:
            self.inputs.check_for_unseen_edits()
        if self.plan.edits_large_inputs is None and self.inputs.for_autograd and self.is_eager:
            self.plan.edits_large_inputs = self.inputs.edited_a_large_copy()
        may_carry = self.is_eager and not keeps_buffers
        if self._data_flow:
            warn_of_stored_results(self.args, self._args, self._data_flow)
        is_from_data = self._data_flow.is_from_data if self._data_flow else None
        report = PassReport(self.inputs.was_edited, is_from_data, self.plan if self.is_eager else None, may_carry)
        buffers = self.binding.finish(self.plan.mutable, self.packed.layout.mutable, report)
        for i in self.packed.layout.mutable:
            path = self.model.index.paths[i]
            self._buffers, buffers[path] = self._buffers | {path: self.weights[i]}, self._mutable_leaf(i)
        if self.kept:
            self.kept.end_pass(buffers)
        if self.plan.moves_buffers is None and self.is_eager:
            self.plan.moves_buffers = were_moved(self._buffers, buffers)
        if keeps_buffers:
            refuse_changed_buffers(self.old_buffers, self._buffers, buffers)
        if set(map(_layout, grads.values())) != {torch.strided}:
            grads = {i: grad.to_dense() for i, grad in grads.items()}
        buffers = next_buffers(self.old_buffers, self._buffers, buffers) if buffers else buffers
        if self.inputs.has_backups:
            buffers = {path: buffer.clone() for path, buffer in buffers.items()}
        return LossOutput(None if loss is None else loss.clone(), self.read_aux(aux), grads, buffers)

    def find_node_hooks(self, leaves: Mapping[int, Tensor]) -> bool:
        """Whether the loss has hooked the accumulation of a leaf's gradient. Warns of such hooks on the originals."""
        with internals.outside_transforms(), torch.enable_grad():
            originals = dict(self.model.original_tensors) | self.parameters
            hooked = [i for i in leaves if i in originals and internals.has_node_hooks(originals[i])]
        if hooked:
            warn(
                f"The hook on the accumulator node of {listing(self.model.index.paths[i] for i in hooked)} never runs, "
                "since a step fills no .grad. Use the tensor's register_hook, which can change the gradient."
            )
        with torch.enable_grad():
            return any(internals.has_node_hooks(t) or internals.has_accumulation_hooks(t) for t in leaves.values())

    def originals(self) -> dict[int, str]:
        """By id, the path of each tensor that `init` was given. The loss must not compute with one."""
        tensors = dict(self.model.original_tensors) | self.parameters
        return {id(tensors[i]): self.model.index.paths[i] for i in sorted(tensors)}

    def refuse_originals(self, used: Collection[int]) -> None:
        """`used` has the ids of the leaves that the loss was computed from."""
        is_clear = self.binding.replacements.parameter_ids.isdisjoint(used) and not self.model.original_tensors
        if not is_clear and (paths := [path for key, path in self.originals().items() if key in used]):
            raise original_was_used(paths)

    def _mutable_leaf(self, i: int) -> Tensor:
        """What the pass has left in a mutable leaf, which it may have replaced at any of its places."""
        model, given, old = self.model, self.weights[i], self.packed.frozen[i]
        entries = zip(model.entries, model.treespec.flatten_up_to(self._params)) if i in model.entries else ()
        found = [value for entry, value in entries if entry == i] + model.parameters_of(i)
        new = next((value for value in found if value is not given), given)
        if new is not given and type(new) is nn.Parameter and self.inputs and not self.inputs.for_autograd:
            raise NeedsAutograd("makes an nn.Parameter")
        if not isinstance(new, Tensor) or (new.shape, new.device) != (old.shape, old.device):
            raise RuntimeError(
                f"The forward pass made the mutable weight {model.index.paths[i]!r} {describe(new)}, but it must keep "
                f"the shape {tuple(old.shape)} and its device. A buffer or a plain attribute may change its shape."
            )
        return new.to(old.dtype)

    def read_aux(self, aux: Any) -> Any:
        if aux is None:
            return None
        if is_transformed():
            return map_tensors(torch.clone, aux, objects=True)
        assert self.inputs is not None
        shared = set(map(address, [*self.weights, *(self.inputs.borrowed if self.inputs.has_backups else ())]))
        return map_tensors(lambda t: t.detach().clone() if address(t) in shared else t.detach(), aux, objects=True)


def _explain_threads(error: RuntimeError, is_half: bool) -> None:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)] if is_half else []
    if any(os.path.basename(file) in _THREADS for file in files):
        error.add_note(
            "This was raised in another thread. The weights are in half precision, but autocast is thread-local: enter "
            "torch.autocast in that thread too."
        )
