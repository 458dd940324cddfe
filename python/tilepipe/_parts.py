"""The parts of a layer: small immutable values that refer to the caller's tensors."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from tilepipe._operations import Activation
from tilepipe._quantized_tensor import Weight

Scoring = Literal["softmax", "sigmoid"]


@dataclass(frozen=True, eq=False)
class Linear:
    """weight(v) + bias, with a weight of [out, in] as nn.Linear holds it."""

    __module__ = "tilepipe"  # Pickles hold this name.

    weight: Weight
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    """v / sqrt(mean(v * v) + eps) * (offset + weight) for each token. Gemma's offset is 1."""

    __module__ = "tilepipe"

    weight: Tensor
    eps: float = 1e-6
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Mlp:
    """down(act(gate(v)) * up(v)), or down(act(up(v))) without a gate. The fields are `mlp`'s."""

    __module__ = "tilepipe"

    up: Weight
    down: Weight
    _: KW_ONLY
    activation: Activation
    gate: Weight | None = None
    up_bias: Tensor | None = None
    gate_bias: Tensor | None = None
    down_bias: Tensor | None = None
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Router:
    """Chooses for each token the `top_k` experts of the largest score + choice_bias, in FP32.

    A tie goes to the lower index. An expert's weight is its score, over the sum of the chosen ones'
    if `renormalize`, times `scale`.

    Attributes:
        weight: [experts, hidden], not quantised.
        bias: Added to the logits.
        choice_bias: FP32, or of the call's dtype.
        groups, top_groups: Only experts in the best `top_groups` of so many equal runs can be
            chosen. A group counts by its best expert, or with a `choice_bias` by its best two.
    """

    __module__ = "tilepipe"

    weight: Tensor
    top_k: int
    _: KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Moe:
    """The experts that the router chooses, plus sigmoid(shared_gate(v)) * shared(v).

    The other fields are `moe`'s. An `expert_map` has a value for each row of the router.
    """

    __module__ = "tilepipe"

    gate_up: Weight
    down: Weight
    _: KW_ONLY
    activation: Activation
    router: Router
    shared: Mlp | None = None
    shared_gate: Linear | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    expert_map: Tensor | None = None
    weights_on_input: bool = False
