"""Replaces a patched block's weights with quantised ones, and brings them back.

The parameter becomes None, so that code which reads or writes it fails rather than see stale or
unscaled values. The codes lie in buffers of integers, which follow `.to()` but are never cast.
`state_dict` and `load_state_dict` go on using 16-bit weights under the parameter's name.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tilepipe._packings import as_integers
from tilepipe._patch_weights import BLOCK_ROWS, OWN_FP8, Place
from tilepipe._quantize import quantize
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import Recipe, values_per_byte

_HOOKS = "_tilepipe_fp8_hooks"


def _as_integers(weight: QuantizedTensor) -> list[Tensor]:
    return [as_integers(each) for each in weight._tensors()]


class _OwnWeight(NamedTuple):
    """Names the buffers. `like` is empty, and has the dtype that the weight would have."""

    parts: tuple[tuple[str, torch.dtype], ...]
    like: str
    recipe: Recipe
    is_transposed: bool
    requires_grad: bool

    def _view(self, owner: Any) -> QuantizedTensor:
        data, scales, *secondary = (owner._buffers[name].view(dtype) for name, dtype in self.parts)
        return QuantizedTensor._unchecked(data, scales, self.recipe, *secondary)

    def read(self, owner: Any, x: Tensor) -> QuantizedTensor:
        like = owner._buffers[self.like]
        if like.dtype is not x.dtype:
            raise ValueError(
                f"its weights stand for {like.dtype}, beside {x.dtype}; cast the input"
            )
        return self._view(owner)

    def dequantize(self, owner: Any) -> Tensor:
        weight = self._view(owner).dequantize(owner._buffers[self.like].dtype)
        return weight.mT.contiguous() if self.is_transposed else weight

    def load(self, owner: Any, weight: Tensor) -> None:
        """In place, for captured graphs."""
        own = self._view(owner)
        weight = weight.detach().to(own.device)
        if own.format == "int4":  # Its scales get the weight's dtype.
            weight = weight.to(own.scales.dtype)
        made = quantize(weight.mT if self.is_transposed else weight, self.recipe)
        for target, values in zip(_as_integers(own), _as_integers(made), strict=True):
            target.copy_(values)


def _save(owner: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, weight in vars(owner)[OWN_FP8].items():
        state[prefix + name] = weight.dequantize(owner)


def _load(owner: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
    *_, missing, _, errors = others
    for name, weight in vars(owner)[OWN_FP8].items():
        *stack, rows, columns = weight._view(owner).shape
        shape = (*stack, columns, rows) if weight.is_transposed else (*stack, rows, columns)
        if (given := state.pop(prefix + name, None)) is None:
            missing.append(prefix + name)
        elif given.shape != shape:
            errors.append(f"{prefix}{name} is {list(given.shape)}, but must be {list(shape)}")
        else:
            weight.load(owner, given)


def _wide(places: list[Place]) -> list[Place]:
    weights = [(each, each.owner._parameters.get(each.name)) for each in places]
    return [each for each, weight in weights if weight is not None and weight.element_size() > 1]


def require_quantizable(places: list[Place], recipe: Recipe) -> None:
    for owner, name, storage, is_merged in _wide(places):
        weight: Any = owner._parameters[name]
        if type(weight) is not nn.Parameter or not isinstance(owner._parameters, dict):
            raise ValueError("its weights are sharded, or managed elsewhere; leave out quantize")
        rows = weight.size(-1 if storage == "transposed" else -2)
        if weight.size(-2 if storage == "transposed" else -1) % values_per_byte(recipe) != 0:
            raise ValueError("a weight has an odd number of inputs, but a byte holds two; use FP8")
        if is_merged and recipe == "fp8_block" and rows % (2 * BLOCK_ROWS) != 0:
            raise ValueError(
                'a block of scales would span its gate and up projections; use quantize="fp8_row"'
            )


def quantize_weights(places: list[Place], recipe: Recipe) -> bool:
    """Returns whether the block now has such weights. A checkpoint's own FP8 stays as it is."""
    for owner, name, storage, _ in _wide(list(dict.fromkeys(places))):
        weight: Any = owner._parameters[name]
        is_transposed = storage == "transposed"
        quantized = quantize(weight.detach().mT if is_transposed else weight.detach(), recipe)
        like, *names = (f"{name}_tilepipe_{each}" for each in ("like", "data", "scales", "global"))
        parts = tuple(zip(names, (each.dtype for each in quantized._tensors()), strict=False))
        made = _OwnWeight(parts, like, recipe, is_transposed, weight.requires_grad)
        buffers = [weight.new_empty(0), *_as_integers(quantized)]
        for buffer, values in zip([like, *names], buffers, strict=False):
            owner.register_buffer(buffer, values, persistent=False)
        if OWN_FP8 not in vars(owner):
            vars(owner)[OWN_FP8] = {}
            vars(owner)[_HOOKS] = _register_hooks(owner)
        vars(owner)[OWN_FP8][name] = made
        owner._parameters[name] = None
    return any(OWN_FP8 in vars(each.owner) for each in places)


def _register_hooks(owner: Any) -> list[RemovableHandle]:
    # These have public names only since PyTorch 2.5.
    saving = owner._register_state_dict_hook(_save)
    return [saving, owner._register_load_state_dict_pre_hook(_load, with_module=True)]


def restore_weights(owner: nn.Module) -> None:
    if OWN_FP8 not in vars(owner):
        return
    weights = vars(owner)[OWN_FP8]
    for name, weight in list(weights.items()):
        if owner._parameters[name] is None:
            owner._parameters[name] = nn.Parameter(weight.dequantize(owner), weight.requires_grad)
        for buffer in (weight.like, *dict(weight.parts)):
            delattr(owner, buffer)
        del weights[name]
    del vars(owner)[OWN_FP8]
    for handle in vars(owner).pop(_HOOKS):
        handle.remove()
