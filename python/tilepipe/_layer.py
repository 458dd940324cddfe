"""All that a transformer does between two attention calls."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tilepipe._layer_fields import fields_of, operation_for
from tilepipe._options import Options
from tilepipe._parallel_layer import layer_in_group
from tilepipe._parts import Linear, Mlp, Moe, Norm


def layer(
    x: Tensor,
    residual: Tensor | None,
    *,
    out_proj: Linear | None = None,
    out_norm: Norm | None = None,
    norm: Norm | None,
    block: Mlp | Moe,
    block_norm: Norm | None = None,
    next_norm: Norm | None = None,
    next_proj: Linear | Sequence[Linear] | None = None,
    options: Options | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Any]:
    """Returns the new residual r and the next layer's input y, as new tensors:

        r = residual + out_norm(out_proj(x))
        r = r + block_norm(block(norm(r)))
        y = next_proj(next_norm(r))

    A part that is None is the identity, and a residual of None is zero. With neither `next_norm`
    nor `next_proj`, y is None. On a Hopper GPU, few tokens are one launch.

    Each weight may have a format of its own. It has no backward pass. Autocast casts the residual
    too, so r is never FP32. Everything else is as for `mlp`.

    Args:
        x: [..., the inputs of out_proj]: what attention returned.
        residual: [..., hidden].
        out_norm, block_norm: For models that normalise a branch's output, such as Gemma.
        next_proj: With up to four in a tuple, such as Q, K and V, y is a tuple too.
        options: How the call runs.
        group: A torch.distributed group, over which out_proj's and the block's results are summed.
            Each rank passes its Megatron-style shards and its columns of x. The residual, the
            norms, the router and the biases of out_proj and down are whole. All ranks get the same
            r, and their own columns of y.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    if group is not None:
        parts: dict[str, Any] = {
            "out_proj": out_proj,
            "out_norm": out_norm,
            "norm": norm,
            "block": block,
        }
        parts |= {"block_norm": block_norm, "next_norm": next_norm, "next_proj": next_proj}
        r, *y = layer_in_group(group, x, residual, parts, options)
    else:
        fields = fields_of(
            x,
            residual,
            out_proj=out_proj,
            out_norm=out_norm,
            norm=norm,
            block=block,
            block_norm=block_norm,
            next_norm=next_norm,
            next_proj=next_proj,
        )
        r, *y = operation_for(block).call(*fields, None, options)
    return r, tuple(y) if isinstance(next_proj, tuple | list) else y[0] if y else None
