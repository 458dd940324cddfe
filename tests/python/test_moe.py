"""moe is right for any shape, layout and routing. The simplest cases come first."""

import pytest
import torch

import tilepipe
from backends import sized
from blocks import ACTIVATIONS, DTYPES, assert_close, assert_same_bits
from experts import (
    GPT_OSS,
    assert_moe_right,
    moe_guarded,
    moe_reference,
    moe_with_rows,
    only_rows,
    random_moe,
    stacked,
)
from guards import LAYOUTS, assert_guards_intact, placed, poisoned, poisoned_bytes
from tilepipe import _testing

BIASES = ("gate_up_bias", "down_bias")
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@pytest.mark.parametrize("pipelined", [False, True], ids=["serial", "pipelined"])
@pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])
@pytest.mark.parametrize("rows", [[8], [128], [128, 128], [5, 70]], ids=str)
def test_the_simplest_blocks(tiled_device, rows, gated, pipelined):
    block = moe_with_rows(tiled_device, rows, 64, 64, gated=gated)
    plan = {"cluster_size": 1, "stages": [{"tile_width": 128}, {"tile_width": 64}]}
    assert_moe_right(block, plan=plan, options=tilepipe.Options(pipelined=pipelined))


@each_dtype
@pytest.mark.parametrize("tokens", [1, 7, 33, 129, 300])
def test_any_token_count(tiled_device, tokens, dtype):
    block = random_moe(tiled_device, tokens, experts=8, dtype=dtype)
    assert_same_bits(tilepipe.moe(**block), assert_moe_right(block))


@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257, 2200])
def test_any_number_of_rows_for_an_expert(tiled_device, rows):
    """Alone, where they set the tiles' height, and between neighbours that they could overwrite."""
    assert_moe_right(moe_with_rows(tiled_device, [0, rows], 64, 128))
    assert_moe_right(moe_with_rows(tiled_device, [5, rows, 0, rows, 130], 64, 128))


def test_one_workspace_serves_fewer_tokens_too(tiled_device):
    size = tilepipe.moe_workspace_size(**random_moe(tiled_device, 130))
    for tokens in (130, 64, 1):
        block, workspace = random_moe(tiled_device, tokens), poisoned_bytes(size, tiled_device)
        before = workspace.clone()
        assert_same_bits(tilepipe.moe(**block, workspace=workspace), tilepipe.moe(**block))
        assert_guards_intact(workspace)
        assert not torch.equal(workspace, before)


def test_the_size_of_a_workspace_follows_autocast(tiled_device):
    block = random_moe(tiled_device, 9)
    with torch.autocast(block["x"].device.type, torch.bfloat16):
        size = tilepipe.moe_workspace_size(**block | {"x": block["x"].float()})
    assert size == tilepipe.moe_workspace_size(**block)


def test_a_workspace_changes_neither_gradients_nor_traces(tiled_device):
    block = random_moe(tiled_device, 9)
    x = block.pop("x").requires_grad_()
    workspace = poisoned_bytes(tilepipe.moe_workspace_size(x, **block), tiled_device)
    results = []
    for moe, memory in [
        (tilepipe.moe, None),
        (tilepipe.moe, workspace),
        (torch.compile(tilepipe.moe, backend="eager", fullgraph=True), workspace),
    ]:
        y = moe(x, **block, workspace=memory)
        results.append(torch.cat([y, *torch.autograd.grad(y.sum(), x)], -1))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_empty_experts(tiled_device):
    assert_moe_right(moe_with_rows(tiled_device, [0, 5, 0, 0, 130, 0, 1, 0]))
    assert_moe_right(moe_with_rows(tiled_device, [0, 0, 0, 0, 0, 0, 0, 300]))


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("top_k", [1, 3, 8, 9, 40])
def test_any_top_k(tiled_device, top_k, tokens):
    """With 40, ids repeat, so an expert has more rows than there are tokens."""
    assert_moe_right(random_moe(tiled_device, tokens, 64, 64, experts=12, top_k=top_k))


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("weight_type", ["fp32", *DTYPES])
def test_the_types_of_the_routing(tiled_device, id_type, weight_type):
    block = random_moe(tiled_device, 40, dtype=DTYPES.get(weight_type, torch.float16))
    block["expert_ids"] = block["expert_ids"].to(id_type)
    block["expert_weights"] = block["expert_weights"].to(DTYPES.get(weight_type, torch.float32))
    assert_moe_right(block)


def test_ids_out_of_range_add_nothing(tiled_device):
    """The last two rows' ids would be valid if cut to 32 bits."""
    ids = [[0, -1], [8, 3], [-1, -1], [2**32, 2**32 + 1], [-(2**32), -(2**63)]]
    block = random_moe(tiled_device, len(ids), experts=8, biases=BIASES)
    block["expert_ids"] = ids = torch.tensor(ids, device=tiled_device)
    block["expert_weights"][(ids < 0) | (ids >= 8)] = torch.nan
    assert (assert_moe_right(block)[2:] == 0).all()


@pytest.mark.parametrize("pipelined", [False, True], ids=["serial", "pipelined"])
def test_every_slot_may_be_skipped(tiled_device, pipelined):
    block = random_moe(tiled_device, 140)
    nowhere = block | {"expert_ids": torch.full_like(block["expert_ids"], -1)}
    options = tilepipe.Options(pipelined=pipelined)
    assert (moe_guarded(nowhere, options=options) == 0).all()
    assert_moe_right(block, options=options)


@pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(tiled_device, activation, gated):
    assert_moe_right(random_moe(tiled_device, 40, activation=activation, gated=gated))


@pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])
@pytest.mark.parametrize("biases", [BIASES[:1], BIASES[1:], BIASES], ids="+".join)
def test_biases(tiled_device, biases, gated):
    assert_moe_right(random_moe(tiled_device, 150, biases=biases, gated=gated))


def test_the_down_bias_is_weighted_like_the_rest(tiled_device):
    block = random_moe(tiled_device, 9, experts=8, top_k=4, biases=BIASES[1:])
    block["down"].zero_()
    block["down_bias"].fill_(1)
    block["expert_weights"].fill_(0.25)
    assert (moe_guarded(block) == 1).all()


@pytest.mark.parametrize(
    ("gate", "up", "keywords", "expected"),
    [
        (20, 20, {}, 400),
        (20, 20, {"limit": 10}, 99.995),
        (20, 20, GPT_OSS, 56.0),
        (20, -20, GPT_OSS, -42.0),
        (40, 1, {"activation": "gelu_tanh"}, 40),
        (-40, 1, {"activation": "gelu_tanh"}, 0),
    ],
    ids=str,
)
def test_known_values(tiled_device, gate, up, keywords, expected):
    block = random_moe(tiled_device, 1, 64, 64, top_k=1, dtype=torch.float16, **keywords)
    block["x"].fill_(1)
    block["gate_up"][:, :64], block["gate_up"][:, 64:] = gate / 64, up / 64
    block["down"].fill_(1 / 64)
    assert moe_guarded(block).flatten().tolist() == pytest.approx([expected] * 64, rel=1e-3)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True], ids=["gate_first", "interleaved"])
@pytest.mark.parametrize("layout", ["dense", "in_out"])
def test_clamped_swiglu_with_biases(tiled_device, layout, interleaved, dtype):
    """In [in, out] order and interleaved, it is gpt-oss. About a third of the values are cut."""
    clamp = GPT_OSS | {"limit": 1.0, "interleaved": interleaved}
    block = random_moe(tiled_device, 150, 192, 192, biases=BIASES, dtype=dtype, **clamp)
    assert_moe_right(block | {name: stacked(block[name], layout) for name in ("gate_up", "down")})


@pytest.mark.parametrize("tokens", [1, 70])
def test_gpt_oss_weights_are_read_in_place(tiled_device, tokens):
    block = random_moe(tiled_device, tokens, 320, 320, experts=16, interleaved=True, **GPT_OSS)
    block |= {name: block[name].mT.contiguous().mT for name in ("gate_up", "down")}
    assert _testing.workspace_size(**block) < block["down"].nbytes / 4
    assert_moe_right(block)


@pytest.mark.parametrize("tokens", [5, 200])
@pytest.mark.parametrize(
    "widths",
    [(8, 8, 8), (72, 200, 328), (320, 448, 832), (1, 1, 1), (61, 83, 77), (64, 64, 1100)],
    ids=str,
)
def test_any_widths(tiled_device, widths, tokens):
    hidden, intermediate, outputs = widths
    sizes = {"outputs": outputs, "biases": BIASES, "dtype": torch.float16}
    assert_moe_right(random_moe(tiled_device, tokens, hidden, intermediate, **sizes))


@pytest.mark.parametrize("name", ["gate_up", "down"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "in_out", "spaced", "experts_inside", "expanded"])
def test_any_layout_of_the_weights(tiled_device, layout, name):
    block = random_moe(tiled_device, 140, 136, 200, experts=3)
    weights = block[name]
    block[name] = (
        weights[0].expand_as(weights) if layout == "expanded" else stacked(weights, layout)
    )
    assert_moe_right(block)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_rest(tiled_device, layout):
    block = random_moe(tiled_device, 37, top_k=3, biases=BIASES)
    block["expert_weights"] = block["expert_weights"].bfloat16()
    block |= {name: placed(block[name], layout) for name in ("x", "expert_weights", *BIASES)}
    block["expert_ids"] = block["expert_ids"].T.repeat_interleave(2, 0)[::2].T
    assert_moe_right(block, out=poisoned(37, 128, block["x"], layout))


@pytest.mark.parametrize("layout", ["dense", "misaligned"])
@pytest.mark.parametrize("tokens", [5, 700])
def test_out_may_be_x(tiled_device, tokens, layout):
    block = random_moe(tiled_device, tokens, 576, 64, top_k=3)
    block["x"] = placed(block["x"], layout)
    assert assert_moe_right(block, out=block["x"]) is block["x"]


def test_leading_dimensions(tiled_device):
    block = random_moe(tiled_device, 12)
    expected = assert_moe_right(block)
    names = ("x", "expert_ids", "expert_weights")
    batched = {name: block[name].unflatten(0, (3, 4)) for name in names}
    for changes in (batched, {"x": batched["x"]}):
        assert_same_bits(tilepipe.moe(**block | changes), expected.view(3, 4, -1))
    swapped = {name: value.transpose(0, 1) for name, value in batched.items()}
    assert_same_bits(tilepipe.moe(**block | swapped), expected.view(3, 4, -1).transpose(0, 1))
    assert_close(tilepipe.moe(**only_rows(block, 5)), moe_reference(block)[5])


@pytest.mark.parametrize(
    "empty", ["tokens", "hidden", "intermediate", "outputs", "experts", "top_k"]
)
def test_any_size_may_be_zero(tiled_device, empty):
    sizes = {"tokens": 5, "hidden": 64, "intermediate": 64, "outputs": 64, empty: 0}
    assert_moe_right(random_moe(tiled_device, biases=BIASES, **sizes))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(700, 8, 3), (16500, 16, 8), (3, 2048, 8), (600, 2048, 8)]
)
def test_many_slots_and_many_experts(tiled_device, tokens, experts, top_k):
    """The sort takes a second block after 2048 slots, and longer shares after 131072."""
    block = random_moe(tiled_device, tokens, 16, 16, experts=experts, top_k=top_k)
    block["expert_ids"][::7, 0] = -1
    block["expert_ids"][-1, -1] = experts - 1
    assert_moe_right(block)


@pytest.mark.parametrize("weight_type", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_sum_is_a_launch_of_its_own_with_the_same_bits(tiled_device, weight_type):
    block = random_moe(tiled_device, 1030, 16, 16, experts=12, top_k=11, outputs=3001)
    block["expert_ids"][::3, 1], block["expert_weights"][::3, 1] = -1, torch.nan
    block["expert_weights"] = block["expert_weights"].to(weight_type)
    rows = slice(1000, None)
    options = tilepipe.Options(batch_invariant=True)
    expected = assert_moe_right(only_rows(block, rows), options=options)
    assert_same_bits(moe_guarded(block, options=options)[rows], expected)


@pytest.mark.parametrize("tokens", [1, 16, 128, 3000])
@pytest.mark.parametrize("shape", [(2048, 768, 128, 8), (1024, 3584, 8, 2)], ids=str)
def test_blocks_of_a_real_size(hopper, shape, tokens):
    hidden, intermediate, experts, top_k = shape
    assert_moe_right(random_moe(hopper, tokens, hidden, intermediate, experts=experts, top_k=top_k))


def test_an_unused_experts_weights_have_no_effect(tiled_device):
    """No width fills its last tile, so a tile that ran on would reach the next expert."""
    for layout in ("dense", "in_out"):
        block = moe_with_rows(tiled_device, [0, 9, 0, 140, 0], 72, 200, biases=BIASES)
        block |= {name: stacked(block[name], layout) for name in ("gate_up", "down")}
        expected = assert_moe_right(block)
        for name in ("gate_up", "down", *BIASES):
            block[name][::2] = torch.nan
        assert_same_bits(moe_guarded(block), expected)


@pytest.mark.parametrize("tokens", [8, 300])
def test_padding_rows_do_not_change_the_others_bits(tiled_device, tokens):
    block = random_moe(tiled_device, tokens, experts=16, top_k=8)
    padding = torch.arange(tokens, device=tiled_device) % 8 >= 5
    expected = assert_moe_right(block)[~padding]
    block["expert_ids"][padding] = 0
    for value in (0, torch.nan, torch.inf):
        block["x"][padding] = block["expert_weights"][padding] = value
        assert_same_bits(moe_guarded(block)[~padding], expected)


def test_repeats_give_the_same_bits(tiled_device):
    tokens, repeats = sized(tiled_device, cpu=(40, 10), gpu=(1000, 100))
    block = random_moe(tiled_device, tokens, experts=16, top_k=8)
    expected = assert_moe_right(block).expand(repeats, -1, -1)
    assert_same_bits(torch.stack([tilepipe.moe(**block) for _ in range(repeats)]), expected)


def test_the_workspace_follows_the_slots_and_not_the_experts(tiled_device):
    def size(tokens, experts, top_k):
        block = random_moe(tiled_device, 1, 64, 64, experts=experts, top_k=top_k)
        return _testing.workspace_size(**only_rows(block, torch.zeros(tokens, dtype=torch.int64)))

    results = 16384 * 2 * (64 + 64) * 2
    assert results <= size(16384, 8, 2) <= size(16384, 256, 2) < 1.2 * results
    assert size(32768, 8, 2) == size(16384, 8, 4) == pytest.approx(2 * size(16384, 8, 2), rel=0.01)
    assert size(1, 256, 2) == size(1, 8, 2)
    sizes = [size(tokens, 8, 2) for tokens in range(1, 140)]
    assert sizes == sorted(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(128, 16384), (16384, 64)], ids=str)
def test_rows_past_two_to_the_31_elements(hopper, widths):
    block = only_rows(random_moe(hopper, 64, *widths, top_k=1), torch.arange(131200) % 64)
    block["x"].normal_()
    block["expert_ids"].clamp_(max=2)[-100:] = 3  # These come last among the sorted rows too.
    rows = torch.cat([torch.arange(0, 131200, 997), torch.arange(131100, 131200)])
    assert_close(tilepipe.moe(**block)[rows], moe_reference(only_rows(block, rows)))
    del block
    torch.cuda.empty_cache()


@pytest.mark.slow
def test_experts_past_two_to_the_31_elements(hopper):
    block = random_moe(hopper, 9, 7168, 2048, experts=2, top_k=2)
    expected = moe_reference(block)
    buffer = torch.full((75, 4096 + 2048, 7168), torch.nan, dtype=torch.bfloat16, device=hopper)
    large = {"gate_up": buffer[:, :4096], "down": buffer[:, 4096:].view(75, 7168, 2048)}
    for name, weights in large.items():
        weights[::74] = block[name]
    assert_close(moe_guarded(block | large | {"expert_ids": 74 * block["expert_ids"]}), expected)
    del buffer, large, weights
    torch.cuda.empty_cache()
