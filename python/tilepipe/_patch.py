"""Runs the MLP blocks and the experts of a transformers model through tilepipe."""

import re
from dataclasses import dataclass

import torch
from torch import nn

from tilepipe._patch_dense import patch_dense, unpatch_dense
from tilepipe._patch_experts import patch_experts, unpatch_experts, uses_registry

# These names only decide what is examined and reported, never what is patched.
_BLOCK_NAME = re.compile("mlp|expert|feed_?forward|ffn", re.IGNORECASE)


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names of `model.named_modules()`.

    Attributes:
        patched: One name for each dense block, and one for each layer's experts.
        skipped: Why each other block was left alone.
    """

    __module__ = "tilepipe"  # Pickles hold this name.

    patched: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names_by_reason.setdefault(reason, []).append(name)
        lines = [f"blocks patched: {len(self.patched)}, skipped: {len(self.skipped)}"]
        for reason, (first, *others) in names_by_reason.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  {first or 'the model itself'}{more}: {reason}")
        if not self.patched and not self.skipped:
            lines.append("  found no MLP block or experts in a module of their own")
        return "\n".join(lines)


def _require_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"tilepipe.{operation}: model is of type {type(model).__name__}, but must be a "
            "torch.nn.Module"
        )


def _looks_like_block(name: str, module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict | nn.ModuleList):
        return False
    names = f"{type(module).__name__} {name.rpartition('.')[2]}"
    is_named = _BLOCK_NAME.search(names) is not None or "down_proj" in module._modules
    # A single layer or a router has no more than a weight and a bias of its own.
    has_layers = bool(module._modules) or sum(each.dim() > 1 for each in module.parameters()) > 1
    return is_named and has_layers and next(module.parameters(), None) is not None


def _patch_block(module: nn.Module) -> None:
    if "forward" in vars(module):
        raise ValueError("it has had its forward replaced, as offloading and sharding do")
    if uses_registry(module):
        patch_experts(module)
    elif not module._modules or any(each.dim() == 3 for each in module.parameters(recurse=False)):
        raise ValueError("its forward does not go through transformers' registry of experts")
    else:
        patch_dense(module)


def patch(model: nn.Module) -> PatchReport:
    """Makes a model's dense MLP blocks call `mlp`, and its experts `moe`.

    A block is patched only if its code is proved to compute the same. Each call reads the module's
    own weights, and runs the original forward if the proof no longer holds, as after a LoRA or a
    hook was added. Patching again examines every block anew.

    Raises:
        TypeError: If `model` is no torch.nn.Module.
    """
    _require_module("patch", model)
    unpatch(model)
    blocks = {
        name: module
        for name, module in model.named_modules()
        if uses_registry(module) or _looks_like_block(name, module)
    }
    candidates = set(blocks.values())
    report = PatchReport([], {})
    for name, module in blocks.items():
        try:
            with torch.no_grad():
                _patch_block(module)
            report.patched.append(name)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            # What holds other blocks, such as a router with its experts, is not one itself.
            if candidates.intersection(module.modules()) == {module}:
                report.skipped[name] = str(error)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched.

    Raises:
        TypeError: If `model` is no torch.nn.Module.
    """
    _require_module("unpatch", model)
    for module in model.modules():
        unpatch_dense(module)
        unpatch_experts(module)
