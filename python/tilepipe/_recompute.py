"""The gradients of `mlp`, from its inputs alone.

The hidden activations are rebuilt one chunk at a time. Chunks of tokens each add to the weights'
gradients, and chunks of intermediate columns each add to that of x. The cut runs whichever way
makes those sums smaller.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from tilepipe._autograd import Backward
from tilepipe._gating_gradient import step_back
from tilepipe._norm_gradient import RecomputedNorm
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._schema import Values

# Smaller or more chunks would save little memory, and their GEMMs would leave SMs idle. The count
# also bounds how often the gradient of x is rounded.
_CHUNK_BYTES = 128 << 20
_MOST_CHUNKS = 8

_ALL = slice(None)
_HAS_FP32_PRODUCT = hasattr(torch.ops.aten.addmm, "dtype_out")


class Chunks(NamedTuple):
    """At most one of the two lists has several entries."""

    tokens: list[slice]
    columns: list[slice]


def _cut(size: int, count: int) -> list[slice]:
    step = -(-size // count)
    multiple = 1024 if step > 1024 else 128 if step > 128 else 8
    step = -(-step // multiple) * multiple
    return [slice(start, start + step) for start in range(0, size, step)]


def choose_chunks(tokens: int, tensors: dict[str, Tensor], wanted: Collection[str]) -> Chunks:
    intermediate, hidden = tensors["up"].shape
    whole_bytes = 2 * tokens * intermediate * (3 if "gate" in tensors else 2)
    count = min(_MOST_CHUNKS, -(-whole_bytes // _CHUNK_BYTES))
    weight_sums = 4 * sum(tensors[name].numel() for name in wanted if name != "x")
    input_sums = 2 * tokens * hidden if "x" in wanted else 0
    if count <= 1 or min(weight_sums, input_sums) + whole_bytes // count >= whole_bytes:
        return Chunks([_ALL], [_ALL])
    if weight_sums <= input_sums:
        return Chunks(_cut(tokens, count), [_ALL])
    return Chunks([_ALL], _cut(intermediate, count))


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        if is_first:
            torch.mm(left, right, out=total)
        else:
            total.addmm_(left, right)
    elif total.is_cuda and _HAS_FP32_PRODUCT:
        beta = 0 if is_first else 1
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # Each term is rounded but the sum is not, so the error does not grow with their number.
        _add(total, left @ right, is_first)


def _add(total: Tensor, term: Tensor, is_first: bool) -> None:
    if is_first:
        total.copy_(term)
    else:
        total.add_(term)


class _Accumulators:
    """Holds the gradients while the chunks add to them."""

    def __init__(
        self, tensors: dict[str, Tensor], values: Values, wanted: Collection[str], chunks: Chunks
    ) -> None:
        self._tensors, self._values = tensors, values
        self._projections = ["gate", "up"] if "gate" in tensors else ["up"]
        # As one GEMM, gate and up add to the gradient of x once for each chunk rather than twice.
        terms = len(chunks.columns) * len(self._projections)
        self._joins_projections = terms > _MOST_CHUNKS and "gate" in tensors and "x" in wanted
        self.totals = {}
        for name in wanted:
            # FP32 for x too would cost much of the time and the memory that chunks save.
            is_wide = name != "x" and len(chunks.tokens) > 1
            like = tensors[name]
            self.totals[name] = like.new_empty(
                like.shape, dtype=torch.float32 if is_wide else like.dtype
            )

    def add_chunk(self, output_gradient: Tensor, tokens: slice, columns: slice) -> None:
        totals = self.totals
        x, output_gradient = self._tensors["x"][tokens], output_gradient[tokens]
        layers = self._first_layers(columns)
        # Biases join their products before rounding, or ReLU would open at other places than it
        # did in the forward pass.
        products = [torch.nn.functional.linear(x, *layer) for layer in layers]
        parts = products[0].chunk(2, dim=1) if self._joins_projections else products
        gradients = dict(zip(self._projections, parts, strict=True))
        if list(totals) == ["down"]:
            hidden = torch.empty_like(gradients["up"])
        else:
            hidden = output_gradient @ self._tensors["down"][:, columns]
        step_back(self._values, gradients["up"], gradients.get("gate"), hidden, "down" in totals)
        if self._values["alpha"] != 1:
            hidden.div_(self._values["alpha"])

        is_first = not tokens.start
        if "down" in totals:
            _add_product(totals["down"][:, columns], output_gradient.T, hidden, is_first)
        for name, gradient in gradients.items():
            if name in totals:
                _add_product(totals[name][columns], gradient.T, x, is_first)
            if (bias := totals.get(f"{name}_bias")) is not None:
                _add(bias[columns], gradient.sum(0, dtype=torch.float32), is_first)
        if "x" in totals:
            for index, (gradient, (weight, _)) in enumerate(zip(products, layers, strict=True)):
                _add_product(totals["x"][tokens], gradient, weight, not columns.start and not index)

    def _first_layers(self, columns: slice) -> list[tuple[Tensor, Tensor | None]]:
        weights = [self._tensors[name][columns] for name in self._projections]
        whole_biases = [self._tensors.get(f"{name}_bias") for name in self._projections]
        biases = [None if bias is None else bias[columns] for bias in whole_biases]
        if not self._joins_projections:
            return list(zip(weights, biases, strict=True))
        if all(bias is None for bias in biases):
            return [(torch.cat(weights), None)]
        filled = [weights[0].new_zeros(len(weights[0])) if b is None else b for b in biases]
        return [(torch.cat(weights), torch.cat(filled))]


def _block_gradients(
    output_gradient: Tensor, tensors: dict[str, Tensor], values: Values, wanted: Collection[str]
) -> dict[str, Tensor]:
    """`tensors` holds x as [tokens, hidden], the weights, and the biases ahead of the gating."""
    chunks = choose_chunks(len(tensors["x"]), tensors, wanted)
    backward = _Accumulators(tensors, values, wanted, chunks)
    for tokens in chunks.tokens:
        for columns in chunks.columns:
            backward.add_chunk(output_gradient, tokens, columns)
    return {name: backward.totals.pop(name).to(output_gradient.dtype) for name in wanted}


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def _gradients(output_gradient: Tensor, values: Values, wanted: list[str]) -> dict[str, Tensor]:
    x = values["x"]
    tensors = {
        name: each.dequantize(x.dtype) if isinstance(each, QuantizedTensor) else each
        for name, each in values.items()
        if isinstance(each, Tensor | QuantizedTensor)
    }
    # Each GEMM would otherwise copy these anew, as for the expanded gradient of a sum.
    output_gradient, tensors["x"] = (_as_rows(each).contiguous() for each in (output_gradient, x))

    in_block = [name for name in wanted if name != "norm_weight"]
    norm = None
    if "norm_weight" in tensors:
        norm = RecomputedNorm(tensors["x"], tensors["norm_weight"], values["norm_eps"])
        tensors["x"] = norm.result()
        if "norm_weight" in wanted and "x" not in wanted:
            in_block.append("x")
    gradients = _block_gradients(output_gradient, tensors, values, in_block)
    del tensors
    if norm and "x" in gradients:
        gradients["x"], gradients["norm_weight"] = norm.gradients(gradients["x"])
    return gradients


BACKWARD = Backward(
    _gradients,
    direct={
        "down_bias": lambda gradient: _as_rows(gradient).sum(0).to(gradient.dtype),
        "residual": lambda gradient: gradient,
    },
)
