"""Which trained leaves have a half-precision copy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._base.precision import Policy
from .._base.selectors import select_some
from .._base.tensors import HALF_DTYPES
from .._modules.model import Site
from .layout import Layout


def half_leaves(policy: Policy, layout: Layout, tensors: Sequence[Tensor]) -> set[int]:
    """The ids of the leaves that a loss gets in half precision. `tensors` go to the selector `keep_fp32`."""
    if policy.compute not in HALF_DTYPES or layout.model.fsdp:  # FSDP2 casts as it gathers, or else autocast does
        return set()
    kept = {i for site in layout.model.sites for i in _float32_parameters(site)}
    if policy.keep_fp32 is not None:
        kept |= select_some(policy.keep_fp32, layout.model.index, tensors, "keep_fp32")
    leaves = layout.leaves
    return {i for i in layout.partitions_of if len(leaves[i].shape) > 1 and leaves[i].dtype == torch.float32} - kept


def _float32_parameters(site: Site) -> list[int | None]:
    """The ids of the module's parameters that stay in float32 under mixed precision.

    Embeddings sum many small gradients. The others meet float32 operands in kernels that autocast doesn't cover.
    """
    kinds = (nn.Embedding, nn.EmbeddingBag, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, parametrize.ParametrizationList)
    if site.is_norm or isinstance(site.module, kinds):
        return list(site.params.values())
    # The hook-based weight_norm, spectral_norm and prune derive the weight from parameters with these names.
    return [i for name, i in site.params.items() if name.endswith(("_orig", "weight_g", "weight_v"))]
