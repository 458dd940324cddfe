"""Random problems and their FP64 references. A block is the keywords of `mlp` or of `chain`."""

import re
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import tilepipe
from guards import assert_guards_intact, placed, poisoned, poisoned_bytes
from tilepipe import _testing

ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": F.relu,
    "relu2": lambda v: F.relu(v).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    "silu": F.silu,
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ERROR_LIMITS = {torch.bfloat16: 8e-3, torch.float16: 2e-3}
EXTRAS = ("gate", "up_bias", "gate_bias", "down_bias", "residual")
# The limit holds about a quarter of the gate's values, and half of up's.
CLAMP = {"limit": 0.75, "alpha": 1.702, "up_offset": 1.0}


def random_values(*shape, device, dtype=torch.bfloat16, scale=1.0):
    return placed((torch.randn(shape, device=device) * scale).to(dtype))


def random_weight(outputs, inputs, **where):
    return random_values(outputs, inputs, scale=max(inputs, 1) ** -0.5, **where)


def random_mlp(
    device,
    tokens,
    hidden=128,
    intermediate=320,
    *,
    outputs=None,
    activation="silu",
    extras=("gate",),
    dtype=torch.bfloat16,
):
    outputs = hidden if outputs is None else outputs
    where = {"device": device, "dtype": dtype}
    makers = {
        "x": lambda: random_values(tokens, hidden, **where),
        "up": lambda: random_weight(intermediate, hidden, **where),
        "down": lambda: random_weight(outputs, intermediate, **where),
        "gate": lambda: random_weight(intermediate, hidden, **where),
        "up_bias": lambda: random_values(intermediate, scale=0.5, **where),
        "gate_bias": lambda: random_values(intermediate, scale=0.5, **where),
        "down_bias": lambda: random_values(outputs, scale=0.5, **where),
        "residual": lambda: random_values(tokens, outputs, **where),
    }
    block = {name: makers[name]() for name in ("x", "up", "down", *extras)}
    return block | {"activation": activation}


def random_chain(device, tokens, widths, *, activation="relu", dtype=torch.bfloat16):
    where = {"device": device, "dtype": dtype}
    return {
        "x": random_values(tokens, widths[0], **where),
        "weights": [random_weight(after, before, **where) for before, after in pairwise(widths)],
        "activation": activation,
    }


def with_new_x(block):
    return block | {"x": torch.randn_like(block["x"])}


def weights_of(block):
    return block["weights"] if "weights" in block else [block["up"], block["down"]]


def call(block, **keywords):
    """Runs the block through the public API."""
    return (tilepipe.chain if "weights" in block else tilepipe.mlp)(**block, **keywords)


def call_overridden(block, **keywords):
    name = "chain" if "weights" in block else "moe" if "gate_up" in block else "mlp"
    return getattr(_testing, name)(**block, **keywords)


def poisoned_output(block, layout="dense"):
    return poisoned(len(block["x"]), len(weights_of(block)[-1]), block["x"], layout)


def call_guarded(block, *, out=None, options=None, **overrides):
    """Runs the block on a poisoned output and workspace, and checks the guards around both."""
    out = poisoned_output(block) if out is None else out
    size = _testing.workspace_size(**block, out=out, options=options)
    workspace = poisoned_bytes(size, out.device)
    result = call_overridden(block, out=out, options=options, workspace=workspace, **overrides)
    assert_guards_intact(out)
    assert_guards_intact(workspace)
    return result


def least_workspace(block):
    """The bytes that a call asks for. `workspace_size` may be more, as it serves either kernel."""
    with pytest.raises(ValueError, match="the workspace has 1 bytes") as refusal:
        call_overridden(block, workspace=poisoned_bytes(1, block["x"].device))
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


def clamped(gate, up, limit):
    """The gradient passes at the limit itself, where that of torch.clamp depends on the version."""
    return (
        torch.where(gate > limit, limit, gate),
        torch.where(up.abs() > limit, limit * up.sign(), up),
    )


def clamped_product(block, gate, up):
    """The hidden activations, with the block's limit, alpha and up_offset."""
    if (limit := block.get("limit")) is not None:
        gate, up = clamped(gate, up, limit)
    alpha = block.get("alpha", 1)
    return ACTIVATIONS[block["activation"]](alpha * gate) / alpha * (up + block.get("up_offset", 0))


def reference(block):
    exact = {name: value.double() for name, value in block.items() if torch.is_tensor(value)}
    activate, values = ACTIVATIONS[block["activation"]], exact["x"]
    if "weights" in block:
        for weight in block["weights"][:-1]:
            values = activate(values @ weight.double().T)
        return values @ block["weights"][-1].double().T

    if "norm_weight" in block:
        mean_square = values.square().mean(-1, keepdim=True)
        values = values * (mean_square + block.get("norm_eps", 1e-6)).rsqrt() * exact["norm_weight"]

    def linear(inputs, name):
        return inputs @ exact[name].T + exact.get(f"{name}_bias", 0)

    up = linear(values, "up")
    hidden = clamped_product(block, linear(values, "gate"), up) if "gate" in block else activate(up)
    return linear(hidden, "down") + exact.get("residual", 0)


def assert_close(result, expected, slack=1.0):
    """Bounds the norm of the error, and each element, since a norm would hide a few wrong ones."""
    assert result.shape == expected.shape
    limit = slack * ERROR_LIMITS[result.dtype]
    error = (result.double() - expected).abs()
    typical = expected.square().mean().sqrt()
    wrong = ~(error <= limit * (expected.abs() + 6 * typical))
    assert not wrong.any(), f"{wrong.sum()} wrong values, first at {wrong.nonzero()[0].tolist()}"
    assert error.norm() <= limit * expected.norm()


def assert_right(block, **keywords):
    expected = reference(block)
    result = call_guarded(block, **keywords)
    # Each layer adds its own rounding; the documented limit is that of a block.
    assert_close(result, expected, slack=max(1.0, len(weights_of(block)) / 3))
    return result


def bits(tensor):
    return tensor.view(torch.int16)


def assert_same_bits(result, expected):
    assert torch.equal(bits(result), bits(expected))
