"""A Router's choice in PyTorch's operations, for where `layer` cannot route inside its launch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilepipe._parts import Router


def logits(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):
        return F.linear(values.float(), weight.float(), None if bias is None else bias.float())


def _ranking(keys: Tensor) -> Tensor:
    """The largest first. A tie goes to the lower index, and NaN comes last."""
    return keys.nan_to_num(nan=-torch.inf).sort(descending=True, stable=True).indices


def route(values: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's expert ids, and their FP32 weights."""
    scores = logits(values, router.weight, router.bias)
    scores = scores.softmax(-1) if router.scoring == "softmax" else scores.sigmoid()
    keys = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.groups:
        groups = torch.unflatten(keys, -1, (router.groups, -1))
        counted = 1 if router.choice_bias is None else 2
        worth = groups.gather(-1, _ranking(groups)[..., :counted]).sum(-1)
        is_closed = _ranking(worth).argsort() >= router.top_groups
        keys = groups.masked_fill(is_closed[..., None], torch.nan).flatten(-2)
    ids = _ranking(keys)[..., : router.top_k]
    weights = scores.gather(-1, ids)
    if router.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # Sigmoids may all be zero.
    return ids, weights * router.scale
