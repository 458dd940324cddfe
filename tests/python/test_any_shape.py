"""Rule 1: any shape is right."""

import itertools

import pytest
import torch

import tilepipe
from backends import OWN_KERNELS, SCHEDULERS, sized
from blocks import (
    ACTIVATIONS,
    CLAMP,
    DTYPES,
    EXTRAS,
    assert_close,
    assert_right,
    assert_same_bits,
    call,
    call_guarded,
    poisoned_output,
    random_chain,
    random_mlp,
    reference,
)
from guards import LAYOUTS, placed

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
ODD_LAYOUTS = [layout for layout in LAYOUTS if layout != "dense"]


@each_dtype
@pytest.mark.parametrize("tokens", [1, 9, 31, 33, 63, 64, 65, 127, 128, 129, 257])
def test_every_row_is_written_and_no_more(backend, tokens, dtype):
    block = random_mlp(backend.device, tokens, extras=EXTRAS, dtype=dtype)
    assert_right(block, options=backend.options)


@pytest.mark.parametrize("tokens", [1, 16, 100, 384, 777, 2049])
def test_a_block_of_realistic_size(backend, tokens):
    hidden, intermediate = sized(backend.device, cpu=(256, 512), gpu=(2048, 8192))
    assert_right(random_mlp(backend.device, tokens, hidden, intermediate), options=backend.options)


@each_dtype
@pytest.mark.parametrize("extras", [("up_bias",), ("gate", "gate_bias")], ids=["plain", "gated"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [7, 70])
def test_each_activation(backend, tokens, activation, extras, dtype):
    block = random_mlp(backend.device, tokens, activation=activation, extras=extras, dtype=dtype)
    assert_right(block, options=backend.options)


@each_dtype
@pytest.mark.parametrize("names", [*([name] for name in CLAMP), CLAMP], ids="+".join)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("tokens", [7, 140])
def test_the_clamp(backend, tokens, activation, names, dtype):
    block = random_mlp(backend.device, tokens, activation=activation, extras=EXTRAS, dtype=dtype)
    result = assert_right(block | {name: CLAMP[name] for name in names}, options=backend.options)
    with pytest.raises(AssertionError):
        assert_close(result, reference(block))


@pytest.mark.parametrize("tokens", [8, 140])
def test_a_limit_hides_no_nan(backend, tokens):
    block = random_mlp(backend.device, tokens) | CLAMP
    for name in ("gate", "up"):
        spoilt = block[name].clone()
        spoilt[5, 3] = torch.nan
        assert call(block | {name: spoilt}, options=backend.options).isnan().all()


def test_each_combination_of_gate_biases_and_residual(backend):
    for chosen in itertools.product([False, True], repeat=len(EXTRAS)):
        extras = list(itertools.compress(EXTRAS, chosen))
        if "gate" in extras or "gate_bias" not in extras:
            block = random_mlp(backend.device, 20, outputs=72, extras=extras)
            assert_right(block, options=backend.options)


def activate(backend, activation, values, **gate):
    """Identity weights leave the activation alone to act on the values."""
    identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
    keywords = {"activation": activation, "options": backend.options}
    return tilepipe.mlp(values, identity, identity, **gate, **keywords)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_do_not_overflow(backend, activation):
    magnitudes = torch.tensor([0, 20, 40, 100, 1e4, 1e9, 1e13, 1e18], device=backend.device)
    values = torch.cat([magnitudes, -magnitudes]).bfloat16()[None]
    expected = ACTIVATIONS[activation](values.double())
    result = activate(backend, activation, values)
    torch.testing.assert_close(result.double(), expected, rtol=2**-8, atol=1e-3)


def test_a_gate_is_not_clamped(backend):
    twenty = torch.full((1, 8), 20.0, dtype=torch.bfloat16, device=backend.device)
    identity = torch.eye(8, dtype=torch.bfloat16, device=backend.device)
    assert activate(backend, "silu", twenty, gate=identity).tolist() == [[400.0] * 8]


@pytest.mark.parametrize(("asked", "other"), [("gelu", "gelu_tanh"), ("gelu_tanh", "gelu")])
def test_the_two_gelus_are_told_apart(backend, asked, other):
    """They differ by less than a block's error limit, and most clearly in this range."""
    values = torch.linspace(-3.2, -2.4, 64, device=backend.device).half()[None]
    result = activate(backend, asked, values).double()
    near, far = ((result - ACTIVATIONS[name](values.double())).norm() for name in (asked, other))
    assert near < far / 3


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "outputs"),
    [
        (3, 1280, 3420, 1280),
        (3, 576, 1536, 576),
        (3, 2880, 2880, 2880),
        (130, 63, 65, 129),
        (130, 72, 360, 200),
        (130, 255, 257, 127),
        (200, 1, 64, 7),
        (200, 64, 1, 64),
        (200, 8, 8, 1),
    ],
)
def test_any_width(backend, tokens, hidden, intermediate, outputs):
    block = random_mlp(backend.device, tokens, hidden, intermediate, outputs=outputs, extras=EXTRAS)
    assert_right(block, options=backend.options)


@pytest.mark.parametrize("empty", ["tokens", "hidden", "intermediate", "outputs"])
def test_a_size_of_zero(backend, empty):
    sizes = {"tokens": 5, "hidden": 64, "intermediate": 64, "outputs": 64} | {empty: 0}
    block = random_mlp(backend.device, **sizes, extras=EXTRAS)
    assert_right(block, options=backend.options)
    assert call(block, options=backend.options).shape == (sizes["tokens"], sizes["outputs"])


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
@pytest.mark.parametrize("operand", ["x", "up", "down", *EXTRAS, "out"])
def test_any_layout_of_one_operand(backend, operand, layout):
    block = random_mlp(backend.device, 40, 128, 192, extras=EXTRAS)
    if operand != "out":
        block[operand] = placed(block[operand], layout)
    out = poisoned_output(block, layout if operand == "out" else "dense")
    assert_right(block, out=out, options=backend.options)


@each_dtype
@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("extras", [("up_bias", "down_bias"), EXTRAS], ids=["plain", "gated"])
def test_weights_stored_as_in_by_out(backend, extras, tokens, dtype):
    block = random_mlp(backend.device, tokens, 200, 456, extras=extras, dtype=dtype)
    for name in {"up", "gate", "down"} & block.keys():
        block[name] = placed(block[name], "transposed")
    assert_right(block, options=backend.options)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_as_parts_of_one_tensor(backend, interleaved):
    block = random_mlp(backend.device, 40)
    merged = torch.cat([block["gate"], block["up"]])
    gate, up = (merged[0::2], merged[1::2]) if interleaved else merged.chunk(2)
    assert_right(block | {"gate": gate, "up": up}, options=backend.options)


def test_expanded_operands(backend):
    block = random_mlp(backend.device, 40, extras=EXTRAS)
    for name in ("residual", "gate", "down_bias"):
        block[name] = block[name][:1].expand_as(block[name])
    assert_right(block, options=backend.options)


LEADING_VIEWS = {
    "one_token": lambda tensor: tensor[0, 0, 0],
    "contiguous": lambda tensor: tensor,
    "last_position": lambda tensor: tensor[:, :, -1:],
    "permuted": lambda tensor: tensor.permute(2, 0, 1, 3),
    "sliced": lambda tensor: tensor[:, 1:, :3],
    "no_tokens": lambda tensor: tensor.transpose(0, 2)[:, :0],
}


@pytest.mark.parametrize("view", LEADING_VIEWS.values(), ids=LEADING_VIEWS)
def test_leading_dimensions(backend, view):
    block = random_mlp(backend.device, 2 * 3 * 5, extras=EXTRAS)
    for name in ("x", "residual"):
        block[name] = view(block[name].view(2, 3, 5, -1))
    expected = reference(block)
    fresh = call(block, options=backend.options)
    assert fresh.is_contiguous()
    assert_close(fresh, expected)

    whole = torch.full((2, 3, 5, 128), torch.nan, dtype=torch.bfloat16, device=backend.device)
    out = view(whole)
    assert call(block, out=out, options=backend.options) is out
    assert_close(out, expected)
    assert whole.isfinite().sum() == out.numel()


@pytest.mark.parametrize("layout", ["dense", "misaligned", "transposed"])
@pytest.mark.parametrize("shared", [["x"], ["residual"], ["x", "residual"]], ids="+".join)
def test_out_may_be_x_or_residual(backend, shared, layout):
    many, hidden = sized(backend.device, cpu=(136, 320), gpu=(2056, 1024))
    for tokens in (9, many):
        block = random_mlp(backend.device, tokens, hidden, extras=EXTRAS)
        out = placed(block["x"], layout)
        assert_right(block | dict.fromkeys(shared, out), out=out, options=backend.options)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_chain_may_overwrite_its_input(backend, layers):
    many, width = sized(backend.device, cpu=(130, 576), gpu=(4100, 2048))
    for tokens in (9, many):
        block = random_chain(backend.device, tokens, [width] * (layers + 1))
        assert_right(block, out=block["x"], options=backend.options)


def test_out_may_lie_between_the_rows_of_x(backend):
    block = random_mlp(backend.device, 40)
    x, out = torch.cat([block["x"], block["x"]], dim=1).chunk(2, dim=1)
    assert_close(call(block | {"x": x}, out=out, options=backend.options), reference(block))
    assert_same_bits(x, block["x"])


@each_dtype
@pytest.mark.parametrize("layers", range(1, 9))
def test_chains_of_each_length(backend, layers, dtype):
    widths = [128, 320, 200, 192, 131, 256, 448, 136, 72][: layers + 1]
    assert_right(random_chain(backend.device, 150, widths, dtype=dtype), options=backend.options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_chain_activates_between_its_layers_only(backend, activation):
    block = random_chain(backend.device, 40, [128, 512, 512, 64], activation=activation)
    assert_right(block, options=backend.options)


def test_a_chain_takes_any_iterable_and_defaults_to_identity(device):
    block = random_chain(device, 5, [64, 64, 64], activation="identity")
    result = tilepipe.chain(block["x"], (weight.clone() for weight in block["weights"]))
    assert_close(result, reference(block))


@pytest.mark.parametrize("max_sms", [None, 1, 5])
@pytest.mark.parametrize("pipelined", [True, False], ids=["pipelined", "unpipelined"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_no_option_changes_the_result(tiled_device, scheduler, pipelined, max_sms):
    many, *widths = sized(tiled_device, cpu=(260, 128, 320), gpu=(2100, 512, 2048))
    for tokens, kernel in [(many, "auto"), *((9, kernel) for kernel in OWN_KERNELS)]:
        options = tilepipe.Options(scheduler, kernel, pipelined, max_sms)
        assert_right(random_mlp(tiled_device, tokens, *widths, extras=EXTRAS), options=options)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("tokens", [8, 140])
def test_rows_never_affect_one_another(backend, tokens, activation):
    block = random_mlp(backend.device, tokens, 72, 200, activation=activation, extras=())
    clean = call_guarded(block, options=backend.options)
    block["x"][1::4, 0] = torch.nan
    block["x"][3::4] = torch.inf
    result = call_guarded(block, options=backend.options)
    assert_same_bits(result[0::2], clean[0::2])
    assert result[1::2].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("tokens", [64, 136])
def test_offsets_past_32_bits(backend, tokens, first):
    """All matrices are interleaved in over 4 GiB, of which only their rows are ever touched."""
    size, row_stride = 136, 2**24 + 1024
    block = random_mlp(backend.device, tokens, size, size, extras=("gate", "residual"))
    expected = reference(block)
    memory = torch.empty(size, row_stride, dtype=torch.bfloat16, device=backend.device)
    out, *places = memory[:, first : first + 6 * size].chunk(6, dim=1)
    for name, place in zip(("x", "up", "gate", "down", "residual"), places, strict=True):
        block[name] = place[: len(block[name])].copy_(block[name])
    out = out[:tokens].fill_(torch.nan)
    assert_close(call(block, out=out, options=backend.options), expected)


@pytest.mark.slow
def test_hidden_activations_past_32_bits(gpu_backend):
    block = random_mlp("cuda", 131200, 128, 16384)
    result = call(block, out=poisoned_output(block), options=gpu_backend.options)
    torch.cuda.empty_cache()
    assert result.isfinite().all()
    for rows in (slice(0, 200), slice(65500, 65700), slice(-200, None)):
        assert_close(result[rows], reference(block | {"x": block["x"][rows]}))
