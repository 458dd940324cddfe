"""Sends experts through `moe`, as an implementation in transformers' registries.

transformers looks the implementation up under the name in the module's config. All layers share
that config, other models may too, and `generate` rewrites the name. So each patched module gets a
view of it that names tilepipe, and the config itself goes on choosing the fallback.
"""

import copy
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tilepipe
from tilepipe._operations import Activation
from tilepipe._patch_proof import (
    INPUT,
    Premises,
    has_own,
    match_gating,
    path_of,
    require_unchanged,
    trace,
)
from tilepipe._patch_weights import make_trial_input, read_fp8, read_tensor, require_input

_NAME = "tilepipe"
_PICKLE_VERSION = 1
_FP8_EXPERTS = "transformers.integrations.finegrained_fp8.FP8Experts"
_KNOWN_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


class _Form(NamedTuple):
    """How experts map to `moe`."""

    premises: Premises
    apply_gate: Callable[..., Any]
    activation: Activation
    is_fp8: bool
    is_interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


def _dispatch_of(kind: type[nn.Module]) -> tuple[Any, Callable[..., Tensor]] | None:
    """The registry that a class's forward consults, and the class's own loop over experts."""
    registry, forward = None, kind.forward
    # FP8Experts is wrapped once more for each layer that is made.
    while getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe":
        captured = inspect.getclosurevars(forward).nonlocals
        if not {"experts_interface", "original_forward"} <= captured.keys():
            return None
        registry = captured["experts_interface"] if registry is None else registry
        forward = captured["original_forward"]
    return None if registry is None else (registry, forward)


class _ConfigView:
    _experts_implementation = _NAME

    def __init__(self, config: Any, kind: type[nn.Module], form: _Form) -> None:
        dispatch = _dispatch_of(kind)
        assert dispatch is not None
        self.tilepipe_config, self.tilepipe_kind, self.tilepipe_form = config, kind, form
        self.tilepipe_registry, self.tilepipe_loop = dispatch
        self.tilepipe_registry.register(_NAME, _forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tilepipe_config, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ConfigView":
        config = copy.deepcopy(self.tilepipe_config, memo)
        return _ConfigView(config, self.tilepipe_kind, self.tilepipe_form)

    def __reduce__(self) -> tuple[Any, ...]:
        form = pickle.dumps(self.tilepipe_form)
        return _load_view, (_versions(), self.tilepipe_config, self.tilepipe_kind, form)


def _versions() -> tuple[int, str]:
    return _PICKLE_VERSION, sys.modules["transformers"].__version__


def _load_view(versions: object, config: Any, kind: type[nn.Module], form: bytes) -> Any:
    """Pickles hold this name. A proof about other code is dropped, which unpatches the experts."""
    if versions != _versions() or _dispatch_of(kind) is None:
        return config
    return _ConfigView(config, kind, pickle.loads(form))


def _activate(module: Any, x: Tensor) -> Any:
    return module.act_fn(x)


def _prove(module: Any) -> _Form:
    for name, value in vars(module).items():
        if name.startswith(("has_", "is_")) and name not in _KNOWN_FLAGS and value:
            raise ValueError(f"it sets {name}, which tilepipe does not compute")
    if "megamoe" in str(module.config._experts_implementation):
        raise ValueError("DeepGEMM's Mega MoE repacks its weights and exchanges its tokens")
    apply_gate = type(module)._apply_gate
    term, premises = trace(module, apply_gate if module.has_gate else _activate, lambda _: True)
    premises = premises._replace(settings=(*premises.settings, ("has_gate", module.has_gate)))
    is_fp8 = path_of(type(module)) == _FP8_EXPERTS
    if not module.has_gate:
        if term[0] == "activate" and term[2] == INPUT:
            return _Form(premises, apply_gate, term[1], is_fp8)
    elif (gating := match_gating(term)) is not None:
        gate, up, activation, *clamp = gating
        for split in ("half", "alternate"):
            if (gate, up) == ((split, 0, INPUT), (split, 1, INPUT)):
                return _Form(premises, apply_gate, activation, is_fp8, split != "half", *clamp)  # type: ignore[arg-type]
    raise ValueError("its _apply_gate or act_fn computes something else than tilepipe's gating")


def _read(module: Any, form: _Form, name: str, x: Tensor) -> tuple[Any, Tensor | None]:
    bias = read_tensor(module, f"{name}_bias", x, x.dtype) if module.has_bias else None
    if form.is_fp8:
        return read_fp8(module, name, x, merged=name == "gate_up_proj"), bias
    weight = read_tensor(module, name, x, x.dtype)
    return weight.mT if module.is_transposed else weight, bias


def _run(module: Any, form: _Form, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    require_unchanged(module, form.premises)
    if has_own(module, "_apply_gate") or type(module)._apply_gate is not form.apply_gate:
        raise ValueError("it has had its _apply_gate replaced")
    require_input(x)
    if torch.is_grad_enabled():
        trainable = () if form.is_fp8 else tuple(module._parameters.values())
        for tensor in (x, weights, *trainable):
            if tensor is not None and tensor.requires_grad:
                raise ValueError("moe has no gradient")
    gate_up, gate_up_bias = _read(module, form, "gate_up_proj" if module.has_gate else "up_proj", x)
    if form.is_interleaved and x.is_cuda and not form.is_fp8 and gate_up.stride(-1) != 1:
        raise ValueError(
            "each call would be slowed by a copy of gate_up_proj; first store it the other way "
            "round, as in `weight.data = weight.mT.contiguous().mT`"
        )
    down, down_bias = _read(module, form, "down_proj", x)
    return tilepipe.moe(
        x,
        gate_up,
        down,
        ids,
        weights,
        activation=form.activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        gated=module.has_gate,
        interleaved=form.is_interleaved,
        limit=form.limit,
        alpha=form.alpha,
        up_offset=form.up_offset,
    )


def _forward(module: Any, *inputs: Any, **named: Any) -> Any:
    view = module.config
    if type(view) is not _ConfigView:
        raise ValueError(
            f'experts_implementation="{_NAME}" cannot be chosen by name. Choose one of '
            "transformers' own as the fallback, and call tilepipe.patch(model)"
        )
    if len(inputs) == 3 and not named:
        try:
            return _run(module, view.tilepipe_form, *inputs)
        except (KeyError, TypeError, ValueError):
            pass  # Refused before any launch. The original computes it, or names the fault.
    chosen = view.tilepipe_config._experts_implementation
    if chosen == _NAME:
        chosen = "eager"
    original = view.tilepipe_registry.get_interface(chosen, view.tilepipe_loop)
    return original(module, *inputs, **named)


def uses_registry(module: nn.Module) -> bool:
    return _dispatch_of(type(module)) is not None


def patch_experts(module: Any) -> None:
    form = _prove(module)
    first = getattr(module, "gate_up_proj" if module.has_gate else "up_proj", None)
    x = make_trial_input(first, -2 if module.is_transposed else -1)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
    _run(module, form, x, ids, ids.float())
    module.config = _ConfigView(module.config, type(module), form)


def unpatch_experts(module: Any) -> None:
    if type(view := vars(module).get("config")) is _ConfigView:
        module.config = view.tilepipe_config
