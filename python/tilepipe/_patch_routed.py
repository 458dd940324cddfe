"""Sends experts through `moe` that do not go through transformers' registry.

Their code indexes and loops by the routing, which symbols cannot follow. So it is known by a digest
of its source, and any other version of it is left alone. Only the activation is proved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tilepipe
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._patch_proof import Layer, Premises, path_of, require_unchanged
from tilepipe._patch_source import digest_of
from tilepipe._patch_symbols import INPUT, REWRITE
from tilepipe._patch_trace import input_names, trace
from tilepipe._patch_weights import Place, make_trial_input, read_weight, require_input

_LLAMA4 = "transformers.models.llama4.modeling_llama4.Llama4"
_LONGCAT = "transformers.models.longcat_flash.modeling_longcat_flash.LongcatFlashExperts"
_DIGESTS = {
    f"{_LLAMA4}Router": "b8c700cf056a9fb2",
    f"{_LLAMA4}TextExperts": "cc1605c99539cef9",
    f"{_LLAMA4}TextMoe": "dbe6337c5f06f528",
    _LONGCAT: "bd8ab786b0fcb4f3",
}


def _try_out(places: list[Place], activation: Activation, options: Options | None) -> None:
    x = make_trial_input(places)
    require_input(x)
    gate_up, down = (read_weight(*each[:3], x) for each in places)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
    gate_up = gate_up[: len(down)]
    tilepipe.moe(x, gate_up, down, ids, ids.float(), activation=activation, options=options)


class Llama4Form(NamedTuple):
    """Its own code runs every expert on every token, which it scales by the router's score."""

    premises: Premises
    input_names: tuple[str, ...]
    activation: Activation

    def places(self, layers: list[Any]) -> list[Place]:
        return [Place(layers[0].experts, n, "transposed") for n in ("gate_up_proj", "down_proj")]

    def try_out(self, module: nn.Module, options: Options | None) -> None:
        _try_out(self.places(require_unchanged(module, self.premises)), self.activation, options)

    def run(self, module: Any, inputs: tuple[Any, ...], options: Options | None) -> Any:
        require_unchanged(module, self.premises)
        require_input(inputs[0])
        x = inputs[0].reshape(-1, module.hidden_dim)
        gate_up = read_weight(module.experts, "gate_up_proj", "transposed", x)
        down = read_weight(module.experts, "down_proj", "transposed", x)
        scores, logits = module.router(x)
        # The other scores are zero, and an expert without biases makes zero of zero.
        chosen, ids = scores.topk(module.router.top_k, dim=1)
        routed = tilepipe.moe(
            x[:, None].expand(-1, ids.size(1), -1),
            gate_up,
            down,
            ids[..., None],
            chosen[..., None],
            activation=self.activation,
            options=options,
            weights_on_input=True,
        )
        return module.shared_expert(x) + routed.sum(1).to(x.dtype), logits


class LongcatForm(NamedTuple):
    """The experts past those with weights return their input."""

    premises: Premises
    input_names: tuple[str, ...]
    activation: Activation

    def places(self, layers: list[Any]) -> list[Place]:
        return [Place(layers[0], name, "plain") for name in ("gate_up_proj", "down_proj")]

    def try_out(self, module: nn.Module, options: Options | None) -> None:
        _try_out(self.places(require_unchanged(module, self.premises)), self.activation, options)

    def run(self, module: Any, inputs: tuple[Any, ...], options: Options | None) -> Any:
        require_unchanged(module, self.premises)
        x, ids, weights = inputs
        require_input(x)
        count = module.num_routed_experts
        gate_up = read_weight(module, "gate_up_proj", "plain", x)[:count]
        down = read_weight(module, "down_proj", "plain", x)[:count]
        routed = tilepipe.moe(
            x, gate_up, down, ids, weights, activation=self.activation, options=options
        )
        passed = (weights * (ids >= count)).sum(-1, keepdim=True)
        return (routed + x * passed).to(x.dtype)


def _activate_llama4(module: Any, x: Tensor) -> Any:
    return module.experts.act_fn(x)


def _activate_longcat(module: Any, x: Tensor) -> Any:
    return module.act_fn(module.identity_expert(x))


def _known_as(module: object) -> str | None:
    """FSDP gives a module a subclass."""
    return next((path for path in map(path_of, type(module).__mro__) if path in _DIGESTS), None)


def is_routed(module: nn.Module) -> bool:
    if _known_as(module) == f"{_LLAMA4}TextMoe":
        return _known_as(module._modules.get("experts")) is not None
    return _known_as(module) == _LONGCAT


def prove_routed(module: Any) -> Llama4Form | LongcatForm:
    is_longcat = _known_as(module) == _LONGCAT
    for each in [module] if is_longcat else [module, module.experts, module.router]:
        if _DIGESTS.get(_known_as(each) or "") != digest_of(type(each).forward):
            raise ValueError(
                f"tilepipe does not know this version of {type(each).__name__}.forward; use "
                "transformers 5.17 or 5.27"
            )
    term, premises, _ = trace(module, _activate_longcat if is_longcat else _activate_llama4)
    if term[0] != "activate" or term[2] != INPUT:
        raise ValueError(f"its act_fn is none of tilepipe's activations; {REWRITE}")
    names = input_names(type(module).forward)
    if is_longcat:
        if type(module.identity_expert) is not nn.Identity:
            raise ValueError(f"its identity_expert is no nn.Identity; {REWRITE}")
        return LongcatForm(premises, names, term[1])
    router = Layer("router", type(module.router), type(module.router).forward, ())
    return Llama4Form(premises._replace(layers=(*premises.layers, router)), names, term[1])
