"""Borrows the 4-bit weights of other libraries' layers, and gives them back bit for bit.

The codes and scales move into buffers, in the order that `mlp` reads, and leave empty tensors
behind. Whatever needs them as they were gets them back first: a call of the layer itself,
`load_state_dict` or `unpatch`.

GPTQ's activation order scatters a group over the columns, so they are sorted. The input is then
gathered to suit gate and up, and their rows are sorted to suit down.
"""

import copy
import importlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilepipe._packings import Packing, Scaling, as_integers, pack, packing_of, unpack
from tilepipe._patch_proof import AGAIN
from tilepipe._patch_wrappers import LOAN_HOOKS, LOANED_SCHEME
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import RECIPES, Recipe

LOAN = "_tilepipe_loan"
_BUFFERS = tuple(f"_tilepipe_{each}" for each in ("data", "scales", "secondary", "rows", "columns"))
_DATA, _SCALES, _SECONDARY, _ROWS, _COLUMNS = _BUFFERS


class _Loan(NamedTuple):
    """Layers that are sorted to suit one another share one `order`. Others have None.

    Only compressed-tensors' layers have a `config`, which says whether the model is expanded.
    """

    recipe: Recipe
    scale_dtype: torch.dtype
    order: object
    config: Any


def compression_config(model: nn.Module) -> Any:
    """compressed-tensors' part of the config that `save_pretrained` writes, or None."""
    configs = (getattr(vars(m).get("config"), "quantization_config", None) for m in model.modules())
    return next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), None)


def read_borrowed(layer: Any) -> QuantizedTensor:
    (recipe, dtype, _, _), buffers = layer.__dict__[LOAN], layer._buffers
    secondary = buffers.get(_SECONDARY)
    if recipe == "nvfp4":
        secondary = secondary.view(torch.float32)
    return QuantizedTensor._unchecked(
        buffers[_DATA], buffers[_SCALES].view(dtype), recipe, secondary
    )


def read_borrowed_bias(layer: Any, x: Tensor) -> Tensor | None:
    if (bias := layer.bias) is None:
        return None
    return _take(bias, layer._buffers.get(_ROWS)).to(x.dtype)


def sort_input(x: Tensor, up: Any, gate: Any, down: Any) -> Tensor:
    if LOAN not in up.__dict__ and LOAN not in gate.__dict__ and LOAN not in down.__dict__:
        return x
    first, *others = [getattr(each.__dict__.get(LOAN), "order", None) for each in (up, gate, down)]
    if first is not others[0] or first is not others[1]:
        raise ValueError(f"its layers are no longer in one activation order; {AGAIN}")
    if (columns := up._buffers.get(_COLUMNS)) is None:
        return x
    if x.size(-1) != len(columns):
        raise ValueError(f"its input has {x.size(-1)} columns, but its weights {len(columns)}")
    return x.index_select(-1, columns)


def _take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor[rows]


def _reordered(data: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    return _take(data if columns is None else pack(unpack(data)[:, columns]), rows)


def _column_order(layer: Any, scaling: Scaling) -> Tensor | None:
    if (groups := scaling.groups) is None:
        return None
    size = RECIPES[scaling.recipe]["block"][1] or layer.in_features
    plain = torch.arange(layer.in_features, device=groups.device) // size
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, plain):
        raise ValueError(f"its g_idx does not put {size} columns in each group; quantise it again")
    return None if torch.equal(groups.long(), plain) else order


def _replace(layer: nn.Module, name: str, values: Tensor) -> None:
    is_parameter = name in layer._parameters
    setattr(layer, name, nn.Parameter(values, requires_grad=False) if is_parameter else values)


def _require_readable(layer: Any, packing: Packing) -> None:
    for name in (packing.codes, packing.scales):
        if type(tensor := getattr(layer, name)) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise ValueError(f"its {name} is sharded or not loaded; load it as a plain tensor")
    if layer.in_features % 8 != 0 or (packing.has_inputs_first and layer.out_features % 8 != 0):
        raise ValueError("its packed weights end within a word; use widths that 8 divides")


def _borrow(
    layer: Any,
    scaling: Scaling,
    rows: Tensor | None,
    columns: Tensor | None,
    order: object,
    config: Any,
) -> None:
    packing: Any = packing_of(layer)
    codes, stored = getattr(layer, packing.codes).detach(), getattr(layer, packing.scales).detach()
    scales = stored.mT if packing.has_inputs_first else stored
    recipe, secondary, _ = scaling
    if recipe in ("nvfp4", "mxfp4"):  # Loading may have widened the scales.
        scales = scales.to(RECIPES[recipe]["scale_dtype"])
    elif secondary is not None:
        secondary = None if (secondary == 8).all() else _take(secondary, rows)
    data = _reordered(packing.to_data(codes), rows, columns)
    parts = [data, _take(scales, rows), secondary, rows, columns]
    for name, part in zip(_BUFFERS, parts, strict=True):
        if part is not None:
            layer.register_buffer(name, as_integers(part.contiguous()), persistent=False)
    vars(layer)[LOAN] = _Loan(recipe, scales.dtype, order, config)
    _replace(layer, packing.codes, codes.new_empty(0))
    _replace(layer, packing.scales, stored.new_empty(0))
    if LOAN_HOOKS in vars(layer):
        return
    if "quantization_scheme" in vars(layer):
        # compressed-tensors expands each layer that has one, at the model's first call.
        vars(layer)[LOANED_SCHEME] = vars(layer).pop("quantization_scheme")
    vars(layer)[LOAN_HOOKS] = [
        layer.register_forward_pre_hook(_before_own_call),
        layer._register_state_dict_hook(_save),
        layer._register_load_state_dict_pre_hook(_before_load, with_module=True),
    ]


def borrow_weights(layers: list[Any], config: Any) -> None:
    """Of a block's up, perhaps its gate, and its down. Layers that are not packed stay."""
    layers = list(dict.fromkeys(layers))
    if all(LOAN in vars(each) or packing_of(each) is None for each in layers):
        return
    scalings = {}
    for layer in layers:
        _put_back(layer)
        if (packing := packing_of(layer)) is not None:
            _require_readable(layer, packing)
            if config is None and "weight_packed" in layer._parameters:
                raise ValueError("its packed weights need their config; patch the whole model")
            scalings[layer] = packing.scaling(layer)
    *inner, down = layers
    columns = {layer: _column_order(layer, scaling) for layer, scaling in scalings.items()}
    order = None if all(each is None for each in columns.values()) else object()
    if order is not None:
        orders = [None if (each := columns.get(at)) is None else each.tolist() for at in inner]
        if len(scalings) != len(layers) or orders[0] != orders[-1]:
            raise ValueError(
                "it has an activation order, and a layer that is not packed or a gate with "
                "another order than up's; quantise the whole block at once"
            )
    rows = columns.get(down)
    if rows is not None and inner[0].out_features != len(rows):  # Gate and up are one layer.
        rows = torch.cat([rows, rows + len(rows)])
    for layer, scaling in scalings.items():
        _borrow(layer, scaling, None if layer is down else rows, columns[layer], order, config)


def _as_stored(layer: Any) -> dict[str, Tensor]:
    packing: Any = packing_of(layer)
    weight, buffers = read_borrowed(layer), layer._buffers
    rows, columns = (buffers[at].argsort() if at in buffers else None for at in (_ROWS, _COLUMNS))
    codes = packing.from_data(_reordered(weight.data, rows, columns))
    scales = _take(weight.scales, rows).to(getattr(layer, packing.scales).dtype)
    return {
        packing.codes: codes.view(getattr(layer, packing.codes).dtype),
        packing.scales: scales.mT.contiguous() if packing.has_inputs_first else scales,
    }


def _expanded_state(layer: Any) -> dict[str, Tensor]:
    twin = copy.copy(layer)
    vars(twin).update(
        _parameters=dict(layer._parameters),
        _buffers=dict(layer._buffers),
        _non_persistent_buffers_set=set(layer._non_persistent_buffers_set),
    )
    _put_back(twin)
    twin.quantization_scheme = vars(layer)[LOANED_SCHEME]
    _expand(twin)
    state: dict[str, Tensor] = twin.state_dict()
    return state


def _save(layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """The layer's tensors must be in the form that the saved config states for all of them."""
    if (loan := vars(layer).get(LOAN)) is None:
        return
    tensors = None
    if LOANED_SCHEME in vars(layer) and loan.config.quantization_status.value == "decompressed":
        tensors = _expanded_state(layer)
        for name in [each for each in state if each.startswith(prefix)]:
            del state[name]
    state.update({prefix + name: each for name, each in (tensors or _as_stored(layer)).items()})


def _before_load(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    _put_back(layer)
    if LOANED_SCHEME in vars(layer) and f"{prefix}weight" in state:
        layer.quantization_scheme = vars(layer).pop(LOANED_SCHEME)
        _expand(layer)


def _expand(layer: nn.Module) -> None:
    importlib.import_module("compressed_tensors.compressors").decompress_module(layer)


def _put_back(layer: nn.Module) -> None:
    """The hooks stay, since a layer of compressed-tensors has yet to be expanded."""
    if LOAN not in vars(layer):
        return
    for name, values in _as_stored(layer).items():
        _replace(layer, name, values)
    for name in _BUFFERS:
        if name in layer._buffers:
            delattr(layer, name)
    del vars(layer)[LOAN]


def _before_own_call(layer: nn.Module, _inputs: object) -> None:
    return_weights(layer)


def return_weights(model: nn.Module, but_for: Collection[nn.Module] = ()) -> None:
    """compressed-tensors' layers are then expanded, unless the model's first call will do that."""
    for layer in model.modules():
        if LOAN_HOOKS not in vars(layer) or layer in but_for:
            continue
        _put_back(layer)
        for handle in vars(layer).pop(LOAN_HOOKS):
            handle.remove()
        if LOANED_SCHEME in vars(layer):
            vars(layer)["quantization_scheme"] = vars(layer).pop(LOANED_SCHEME)
            if not hasattr(model, "ct_decompress_hook"):
                _expand(layer)
