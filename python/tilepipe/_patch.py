"""Runs the MLP blocks and the experts of a model through tilepipe."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilepipe._arguments import refuse_type, require_name
from tilepipe._options import Options, checked
from tilepipe._patch_dense import INLINE_PAIRS, Proof, patch_dense, prove_dense, unpatch_dense
from tilepipe._patch_experts import patch_experts, prove_experts, unpatch_experts, uses_registry
from tilepipe._patch_packed import borrow_weights, compression_config, return_weights
from tilepipe._patch_proof import layers_of, require_unchanged
from tilepipe._patch_quantize import quantize_weights, require_quantizable, restore_weights
from tilepipe._patch_report import PatchReport, Site, lines_by_reason
from tilepipe._patch_routed import is_routed
from tilepipe._patch_symbols import REWRITE
from tilepipe._patch_weights import Place
from tilepipe._patch_wrappers import require_reachable_forward
from tilepipe._recipes import RECIPES, Recipe

# These names decide which failures are reported, never what is patched.
_BLOCK_NAME = re.compile("mlp|expert|feed_?forward|ffn|dense.*act.*dense", re.IGNORECASE)
_FILTERED = "the filter left it out"
_REFUSALS = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def _require_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        refuse_type(operation, "model", model, "a torch.nn.Module")


def _is_layer(module: nn.Module) -> bool:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return isinstance(module, nn.Linear) or any(each.dim() > 1 for each in tensors)


def _has_matrices(module: nn.Module) -> bool:
    """Two or more, beside adapters. A single layer or a router has one."""
    own = sum(each.dim() > 1 for each in module.parameters(recurse=False))
    inner = (each for name, each in module.named_modules() if name and "lora_" not in name)
    return not isinstance(module, nn.Linear) and own + sum(map(_is_layer, inner)) > 1


def _has_inline_pair(module: nn.Module) -> bool:
    return any(pair <= module._modules.keys() for pair in INLINE_PAIRS)


def _looks_like_block(name: str, module: nn.Module) -> bool:
    is_named = _BLOCK_NAME.search(f"{type(module).__name__} {name}") is not None
    return is_named or "down_proj" in module._modules or _has_inline_pair(module)


def _prove(module: nn.Module) -> Any:
    if uses_registry(module):
        return prove_experts(module)
    stacks = (each.dim() == 3 and each.size(1) > 1 for each in module.parameters(recurse=False))
    if not is_routed(module) and any(stacks):
        raise ValueError(f"its experts do not go through transformers' registry; {REWRITE}")
    return prove_dense(module)


def _form_of(proof: Any) -> Any:
    return proof.form if isinstance(proof, Proof) else proof


def _find_blocks(name: str, module: nn.Module, blocks: dict[nn.Module, Any]) -> bool:
    """Adds each innermost block's proof, or why it has none. Returns whether there is a block."""
    if module in blocks:
        return True
    is_experts = uses_registry(module) or is_routed(module)
    inner = [each for each in module.named_children() if not is_experts or each[0] != "experts"]
    holds_block = sum(_find_blocks(*each, blocks) for each in inner) > 0
    is_callable = not isinstance(module, nn.ModuleDict | nn.ModuleList)
    # A layer's own two projections may lie beside a block, such as an adapter.
    is_open = not holds_block or _has_inline_pair(module)
    if is_experts or (is_callable and is_open and _has_matrices(module)):
        try:
            proof = _prove(module)
            if not holds_block or blocks.keys().isdisjoint(
                layers_of(module, _form_of(proof).premises)
            ):
                blocks[module] = proof
        except _REFUSALS as error:
            if is_experts or _looks_like_block(name, module):
                blocks[module] = str(error)
    return holds_block or module in blocks


def _under_fsdp(model: nn.Module) -> set[nn.Module]:
    """These modules' weights are whole, and have their dtype, only during a call."""
    roots = (m for m in model.modules() if "FSDPModule" in (k.__name__ for k in type(m).__mro__))
    return {each for root in roots for each in root.modules()}


def _check_block(
    module: nn.Module,
    proof: Any,
    is_sharded: bool,
    options: Options | None,
    recipe: Recipe | None,
    compression: Any,
) -> list[Place]:
    if isinstance(proof, str):
        raise ValueError(proof)
    require_reachable_forward(module, keeps_class=not isinstance(proof, Proof))
    form = _form_of(proof)
    places: list[Place] = form.places(require_unchanged(module, form.premises))
    if not is_sharded:
        borrow_weights([each.owner for each in places], compression)
        form.try_out(module, options)
    if recipe is not None:
        require_quantizable(places, recipe)
    return places


def patch(
    model: nn.Module,
    *,
    options: Options | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    strict: bool = False,
    quantize: Recipe | None = None,
    recompute: bool = True,
) -> PatchReport:
    """Makes a model's dense MLP blocks call `mlp`, and its experts `moe`.

    A block is patched only if its code is proved to compute the same. Each call reads the module's
    own weights, and runs the original forward if the proof no longer holds, as after a LoRA or a
    hook was added. Patching again starts with `unpatch`, and examines every block anew.

    Under torch.compile, with few tokens and no gradient, a dense block and the norms, sums and
    projections around it become one `layer`.

    Args:
        model: Any module.
        options: For every call.
        filter: Gets each block's name and module, and returns whether to patch it.
        strict: Raise rather than skip a block, and make a call raise RuntimeError rather than run
            the original forward.
        quantize: Replaces each patched block's 16-bit weights with those of this recipe. Such a
            block's calls are strict.
        recompute: With False, a dense block of 16-bit weights runs its own code whenever it needs
            a gradient, even if `strict`. It then has PyTorch's speed, memory use and bits.

    Raises:
        TypeError, ValueError: For bad arguments.
        ValueError: If `strict`, and a block that the filter takes is skipped or none is patched.
            The model is then left unpatched.
    """
    _require_module("patch", model)
    checked("patch", options)
    if filter is not None and not callable(filter):
        refuse_type("patch", "filter", filter, "a function of a name and a module")
    for name, flag in (("strict", strict), ("recompute", recompute)):
        if not isinstance(flag, bool):
            refuse_type("patch", name, flag, "a bool")
    if quantize is not None:
        require_name("patch", "quantize", quantize, RECIPES)

    _unpatch_blocks(model)
    blocks: dict[nn.Module, Any] = {}
    sharded, report, taken = _under_fsdp(model), PatchReport([], {}), []
    compression = compression_config(model)
    with torch.no_grad():
        _find_blocks("", model, blocks)
        for name, module in model.named_modules():
            if (proof := blocks.get(module)) is None:
                continue
            if filter is not None and not filter(name, module):
                report.skipped[name] = _FILTERED
                continue
            try:
                places = _check_block(
                    module, proof, module in sharded, options, quantize, compression
                )
                taken.append((name, module, proof, places))
            except _REFUSALS as error:
                report.skipped[name] = str(error)
    failures = [each for each in report.skipped.items() if each[1] != _FILTERED]
    if strict and (failures or not taken):
        return_weights(model)
        lines = lines_by_reason(failures) or ["  found no block to patch"]
        raise ValueError("\n".join(["tilepipe.patch: strict is True, but", *lines]))

    return_weights(model, but_for={each.owner for *_, places in taken for each in places})
    for name, module, proof, places in taken:
        report.patched.append(name)
        report.calls[name] = 0
        is_quantized = quantize is not None and quantize_weights(places, quantize)
        site = Site(name, options, strict, is_quantized, recompute, report)
        (patch_dense if isinstance(proof, Proof) else patch_experts)(module, proof, site)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. Weights that it quantised return to 16 bits, but stay rounded.

    It does nothing to a model that is not patched.

    Raises:
        TypeError: If `model` is no torch.nn.Module.
    """
    _require_module("unpatch", model)
    _unpatch_blocks(model)
    return_weights(model)


def _unpatch_blocks(model: nn.Module) -> None:
    for module in model.modules():
        unpatch_dense(module)
        unpatch_experts(module)
        restore_weights(module)
