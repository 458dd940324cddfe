"""A routing's choices as rows sorted by expert, and PyTorch's GEMMs over each expert's rows."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from tilepipe._torch_private import grouped_mm

# The limits of PyTorch's grouped kernel. It reads rows that start at multiples of 16 bytes.
_ALIGNMENT = 8
_MOST_GROUPS = 1023
_GROUPED_ARCHITECTURES = (9, 10) if torch.__version__ >= "2.9" else (9,)


def has_grouped_kernel(x: Tensor) -> bool:
    """Elsewhere `grouped_mm` is missing, or is a loop that waits for the GPU on each call."""
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and grouped_mm is not None
        and torch.cuda.get_device_capability(x.device)[0] in _GROUPED_ARCHITECTURES
    )


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that the grouped kernel can read, filled up with zeros.

    A matrix holds sorted rows, whose number is free. A stack may be stored either way round.
    """
    is_stack = tensor.dim() == 3
    stored = tensor.mT if is_stack and tensor.stride(1) == 1 else tensor
    sizes = list(tensor.shape)
    sizes[1:] = (size + -size % _ALIGNMENT for size in sizes[1:])
    if (
        sizes == list(tensor.shape)
        and stored.stride(-1) == 1
        and stored.stride(-2) >= stored.size(-1)
        and all(stride % _ALIGNMENT == 0 for stride in stored.stride()[:-1])
        and tensor.data_ptr() % 16 == 0
    ):
        return tensor
    copy = tensor.new_zeros(sizes)
    copy[tuple(map(slice, tensor.shape))] = tensor
    return copy


def with_column(tensor: Tensor, column: Tensor) -> Tensor:
    """One more column, and zeros after it that spare the grouped kernel another copy."""
    zeros = -(tensor.size(-1) + 1) % _ALIGNMENT
    return torch.cat([tensor, F.pad(column[..., None], (0, zeros))], -1)


class ExpertRows:
    """One row for each choice of [tokens, top_k] ids, with the skipped choices last.

    No product reads a skipped choice's row, and it holds anything in a result.
    """

    def __init__(self, ids: Tensor, experts: int, x: Tensor) -> None:
        self._shape, self._experts = ids.shape, experts
        ids = ids.flatten()
        self._is_skipped = (ids < 0) | (ids >= experts)
        ids, self._order = ids.masked_fill(self._is_skipped, experts).sort(stable=True)
        numbers = torch.arange(experts, dtype=ids.dtype, device=ids.device)
        self._ends = torch.searchsorted(ids, numbers, right=True, out_int32=True)
        self._is_grouped = has_grouped_kernel(x) and experts <= _MOST_GROUPS

    def of_tokens(self, values: Tensor) -> Tensor:
        """From [..., width], each row's token's."""
        tokens, top_k = self._shape
        return values.reshape(tokens, values.size(-1))[self._order // max(top_k, 1)]

    def of_choices(self, values: Tensor) -> Tensor:
        """From one value for each choice, a column."""
        return values.flatten()[self._order, None]

    def to_choices(self, rows: Tensor) -> Tensor:
        """[tokens, top_k, width], with zeros for the skipped choices."""
        choices = rows.new_empty(rows.shape).index_copy_(0, self._order, rows)
        return choices.masked_fill_(self._is_skipped[:, None], 0).view(*self._shape, rows.size(1))

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its expert's matrix, of [experts, width of a row, width of the result]."""
        if self._is_grouped and rows.numel() and matrices.numel():
            result: Tensor = grouped_mm(_aligned(rows), _aligned(matrices), self._ends)
            return result[:, : matrices.size(2)]
        result = rows.new_empty(len(rows), matrices.size(2))
        for expert, own in self._ranges:
            torch.mm(rows[own], matrices[expert], out=result[own])
        return result

    def sum_outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, left.T @ right over its own rows."""
        if self._is_grouped and left.numel() and right.numel():
            result: Tensor = grouped_mm(_aligned(left).T, _aligned(right), self._ends)
            # On some GPUs the kernel leaves other values than zero for a group with no rows.
            is_idle = self._ends == F.pad(self._ends[:-1], (1, 0))
            result.masked_fill_(is_idle[:, None, None], 0)
            return result[:, : left.size(1), : right.size(1)]
        result = left.new_zeros(self._experts, left.size(1), right.size(1))
        for expert, own in self._ranges:
            torch.mm(left[own].T, right[own], out=result[expert])
        return result

    @functools.cached_property
    def _ranges(self) -> list[tuple[int, slice]]:
        """The rows of each expert that has any. This waits for the GPU."""
        if self._ends.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "tilepipe.moe: a CUDA graph is capturing the backward pass, but it must read the "
                "routing on the host; PyTorch's grouped GEMM needs BF16, a Hopper or Blackwell GPU "
                f"and at most {_MOST_GROUPS} experts"
            )
        bounds = enumerate(itertools.pairwise([0, *self._ends.tolist()]))
        return [(expert, slice(start, end)) for expert, (start, end) in bounds if start < end]
