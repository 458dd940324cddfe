"""Sends experts through `moe`, as an implementation in transformers' registries.

transformers looks the implementation up under the name in the module's config. All layers share
that config, other models may too, and `generate` rewrites the name. So each patched module gets a
view of it, and the config itself goes on choosing. The view names tilepipe only while that choice
is known to be the plain weighted sum of the experts, and the choice is then the fallback.
"""

import copy
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import tilepipe
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._patch_gating import match_gating
from tilepipe._patch_parallel import local_shards
from tilepipe._patch_proof import Premises, path_of, require_unchanged
from tilepipe._patch_report import Site
from tilepipe._patch_symbols import INPUT, REWRITE
from tilepipe._patch_trace import trace
from tilepipe._patch_weights import (
    Place,
    Storage,
    make_trial_input,
    read_tensor,
    read_weight,
    require_input,
)
from tilepipe._patch_wrappers import has_own, home_of

_NAME = "tilepipe"
_PICKLE_VERSION = 1
_NAME_FIELD = "_experts_implementation_internal"
_FP8_EXPERTS = "transformers.integrations.finegrained_fp8.FP8Experts"
# transformers' implementations that compute the plain sum, by their modules under `integrations`.
_PLAIN_SUMS = {
    "moe": ("auto_experts_forward", "batched_mm_experts_forward", "grouped_mm_experts_forward"),
    "finegrained_fp8": (
        "fp8_auto_experts_forward",
        "fp8_batched_mm_experts_forward",
        "fp8_grouped_mm_experts_forward",
    ),
    "deepgemm": ("deepgemm_bf16_experts_forward", "deepgemm_fp8_fp4_experts_forward"),
    "sonicmoe": ("sonicmoe_experts_forward",),
}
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

    def places(self, layers: list[Any]) -> list[Place]:
        module = layers[0]
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        return [Place(module, name, _storage_of(module, self)) for name in names]

    def try_out(self, module: Any, options: Options | None) -> None:
        x = make_trial_input(self.places([module]))
        ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
        with local_shards([module]):
            _run(module, self, options, x, ids, ids.float())


def _dispatch_of(kind: type[nn.Module]) -> tuple[Any, Callable[..., Tensor]] | None:
    """The registry that a class's forward consults, and the class's own loop over experts."""
    registry, forward = None, kind.forward
    # FP8Experts is wrapped once more for each layer that is made.
    while home_of(forward) == "transformers.integrations.moe":
        captured = inspect.getclosurevars(forward).nonlocals
        if not {"experts_interface", "original_forward"} <= captured.keys():
            return None
        registry = captured["experts_interface"] if registry is None else registry
        forward = captured["original_forward"]
    return None if registry is None else (registry, forward)


def _plain_sums(loop: Callable[..., Tensor], form: _Form) -> tuple[Callable[..., Tensor], ...]:
    """The functions themselves, as anyone may register another under a known name."""
    found = []
    for source, names in _PLAIN_SUMS.items():
        home = f"transformers.integrations.{source}"
        functions = (getattr(sys.modules.get(home), name, None) for name in names)
        found += [each for each in functions if each is not None and home_of(each) == home]
    # Most loops spell out their gating, and so ignore a subclass's _apply_gate.
    if home_of(loop).startswith("transformers.") and (
        home_of(form.apply_gate).startswith("transformers.")
        or "_apply_gate" in loop.__code__.co_names
    ):
        found.append(loop)
    return tuple(found)


def _keeps_name_in_field(config: object) -> bool:
    """Whether its `_experts_implementation` is transformers' property, which reads one field."""
    getter: Any = getattr(getattr(type(config), "_experts_implementation", None), "fget", None)
    is_own = home_of(getter) == "transformers.configuration_utils"
    return is_own and getter.__code__.co_names == (_NAME_FIELD,)


class _ConfigView:
    def __init__(self, config: Any, kind: type[nn.Module], form: _Form, site: Site) -> None:
        dispatch = _dispatch_of(kind)
        assert dispatch is not None
        registry, loop = dispatch
        vars(self).update(
            tilepipe_config=config,
            tilepipe_reads_field=_keeps_name_in_field(config),
            tilepipe_kind=kind,
            tilepipe_form=form,
            tilepipe_site=site,
            tilepipe_registry=registry,
            tilepipe_loop=loop,
            tilepipe_plain_sums=_plain_sums(loop, form),
        )
        registry.register(_NAME, _forward)

    def tilepipe_chosen(self) -> Any:
        """What the module would run unpatched, or None if the config names nothing that exists."""
        config, name = self.tilepipe_config, None
        # A config's own __getattribute__ would add a tenth to the host time of a call.
        if self.tilepipe_reads_field and not is_dynamo_compiling():
            name = object.__getattribute__(config, "__dict__").get(_NAME_FIELD)
        if name is None:
            name = config._experts_implementation
        if name == _NAME:
            name = "eager"
        default = self.tilepipe_loop if name is None or name == "eager" else None
        return self.tilepipe_registry.get(name, default)

    @property
    def _experts_implementation(self) -> Any:
        if self.tilepipe_chosen() in self.tilepipe_plain_sums:
            return _NAME
        name = self.tilepipe_config._experts_implementation
        name = "eager" if name == _NAME else name
        # transformers asks once for each call, and that call then never reaches `_forward`.
        self.tilepipe_site.fall_back(_not_plain(name))
        return name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tilepipe_config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.tilepipe_config, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ConfigView":
        config = copy.deepcopy(self.tilepipe_config, memo)
        return _ConfigView(
            config, self.tilepipe_kind, self.tilepipe_form, copy.copy(self.tilepipe_site)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        form = pickle.dumps(self.tilepipe_form)
        config, kind, site = self.tilepipe_config, self.tilepipe_kind, self.tilepipe_site
        return _load_view, (_versions(), config, kind, form, site)


def _not_plain(name: str | None) -> str:
    return (
        f'its experts implementation, "{name or "eager"}", is not known to be the plain weighted '
        'sum of its experts; if it is one, call set_experts_implementation("grouped_mm")'
    )


def _versions() -> tuple[int, str]:
    return _PICKLE_VERSION, sys.modules["transformers"].__version__


def _load_view(
    versions: object, config: Any, kind: type[nn.Module], form: bytes, site: Site | None = None
) -> Any:
    """Pickles hold this name. A proof about other code is dropped, which unpatches the experts."""
    if versions != _versions() or _dispatch_of(kind) is None:
        return config
    return _ConfigView(config, kind, pickle.loads(form), site or Site())


def _activate(module: Any, x: Tensor) -> Any:
    return module.act_fn(x)


def _prove(module: Any) -> _Form:
    flags = [("has_gate", module.has_gate)]
    for name, value in vars(module).items():
        if name.startswith(("has_", "is_")) and name not in _KNOWN_FLAGS:
            if value:
                raise ValueError(f"it sets {name}, which tilepipe does not compute; {REWRITE}")
            flags.append((name, value))
    apply_gate = type(module)._apply_gate
    term, premises, _ = trace(module, apply_gate if module.has_gate else _activate)
    premises = premises._replace(settings=(*premises.settings, *flags))
    is_fp8 = _FP8_EXPERTS in map(path_of, type(module).__mro__)
    if not module.has_gate:
        if term[0] == "activate" and term[2] == INPUT:
            return _Form(premises, apply_gate, term[1], is_fp8)
    elif (gating := match_gating(term)) is not None:
        gate, up, activation, *clamp = gating
        for split in ("half", "alternate"):
            if (gate, up) == ((split, 0, INPUT), (split, 1, INPUT)):
                return _Form(premises, apply_gate, activation, is_fp8, split != "half", *clamp)  # type: ignore[arg-type]
    raise ValueError(f"its _apply_gate or act_fn differs from tilepipe's gating; {REWRITE}")


def _storage_of(module: Any, form: _Form) -> Storage:
    return "fp8" if form.is_fp8 else "transposed" if module.is_transposed else "plain"


def _read(module: Any, form: _Form, name: str, x: Tensor) -> tuple[Any, Tensor | None]:
    bias = read_tensor(module, f"{name}_bias", x, x.dtype) if module.has_bias else None
    return read_weight(module, name, _storage_of(module, form), x, name == "gate_up_proj"), bias


def _run(
    module: Any,
    form: _Form,
    options: Options | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    require_unchanged(module, form.premises)
    if has_own(module, "_apply_gate") or type(module)._apply_gate is not form.apply_gate:
        raise ValueError("it has had its _apply_gate replaced; restore that method")
    require_input(x)
    gate_up, gate_up_bias = _read(module, form, "gate_up_proj" if module.has_gate else "up_proj", x)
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
        options=options,
    )


def _forward(module: Any, *inputs: Any, **named: Any) -> Any:
    view = module.config
    if type(view) is not _ConfigView:
        raise ValueError(
            f'experts_implementation="{_NAME}" cannot be chosen by name. Choose one of '
            "transformers' own as the fallback, and call tilepipe.patch(model)"
        )
    site = view.tilepipe_site
    try:
        if len(inputs) != 3 or named:
            raise ValueError("it got named or further arguments; pass three by position")
        result = _run(module, view.tilepipe_form, site.options, *inputs)
    except (KeyError, TypeError, ValueError) as error:
        site.fall_back(error)  # The original computes it, or names the fault.
    else:
        site.count_call()
        return result
    return view.tilepipe_chosen()(module, *inputs, **named)


def uses_registry(module: nn.Module) -> bool:
    return _dispatch_of(type(module)) is not None


def prove_experts(module: Any) -> _Form:
    form = _prove(module)
    view = _ConfigView(module.config, type(module), form, Site())
    if (chosen := view._experts_implementation) != _NAME:
        raise ValueError(_not_plain(chosen))
    return form


def patch_experts(module: Any, form: _Form, site: Site) -> None:
    module.config = _ConfigView(module.config, type(module), form, site)


def unpatch_experts(module: Any) -> None:
    if type(view := vars(module).get("config")) is _ConfigView:
        module.config = view.tilepipe_config
