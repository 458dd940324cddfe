"""Gradients and their FP64 references."""

import torch

import tilepipe
from blocks import ERROR_LIMITS, reference


def trainable(block, names=None):
    """The named tensors, by default all, become leaves that require grad."""
    names = [name for name in block if torch.is_tensor(block[name])] if names is None else names
    return block | {name: block[name].detach().requires_grad_() for name in names}


def leaves_of(block):
    return {name: each for name, each in block.items() if getattr(each, "requires_grad", False)}


def reference_gradients(block, output_gradient, reference=reference):
    def widened(each):
        if isinstance(each, tilepipe.QuantizedTensor):
            return each.dequantize().double()
        is_real = torch.is_tensor(each) and each.is_floating_point()
        return each.detach().double() if is_real else each

    exact = trainable({name: widened(each) for name, each in block.items()}, leaves_of(block))
    leaves = leaves_of(exact)
    found = torch.autograd.grad(reference(exact), list(leaves.values()), output_gradient.double())
    return dict(zip(leaves, found, strict=True))


def relative_error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def assert_gradients_right(
    block, function=tilepipe.mlp, dtype=None, reference=reference, **keywords
):
    leaves = leaves_of(block)
    result = function(**block, **keywords)
    output_gradient = torch.randn_like(result)
    found = torch.autograd.grad(result, list(leaves.values()), output_gradient)
    expected = reference_gradients(block, output_gradient, reference)
    limit = ERROR_LIMITS[dtype or result.dtype]
    for name, gradient in zip(leaves, found, strict=True):
        error = (gradient.double() - expected[name]).abs()
        assert error.norm() <= limit * expected[name].norm(), name
        # A norm would hide a few wrong values.
        if error.numel():
            assert error.max() <= 3 * limit * expected[name].abs().max(), name
