"""ParallelMoe from a block of experts.py, and routings that strain it."""

import torch

import tilepipe
from blocks import assert_close
from experts import GPT_OSS, moe_reference, random_moe
from four_bit_weights import KINDS, random_four_bit
from fp8_blocks import RECIPES, ROUNDING_ERROR, exact_values, random_quantized

TOKENS = ("x", "expert_ids", "expert_weights")
STACKS = ("gate_up", "down", "gate_up_bias", "down_bias")
FORMATS = [*RECIPES, *KINDS]


def random_experts(device, tokens, **keywords):
    """Eleven experts divide evenly over no count of devices, and no width is aligned."""
    defaults = {"experts": 11, "top_k": 3, "outputs": 44, "biases": STACKS[2:]}
    return random_moe(device, tokens, 68, 40, **defaults | keywords)


def variants(device, tokens):
    usual = random_experts(device, tokens)
    ids = usual["expert_ids"]
    strays = torch.tensor([-1, -7, 11, 2**32, 2**32 + 1], device=device)
    strays = strays[torch.randint_like(ids, len(strays))]
    is_stray = torch.rand(ids.shape, device=device) < 0.5
    return {
        "usual": usual,
        "one overloaded expert": usual | {"expert_ids": torch.full_like(ids, 10)},
        "ids of no expert": usual
        | {
            "expert_ids": strays.where(is_stray, ids),
            "expert_weights": usual["expert_weights"].masked_fill(is_stray, torch.nan),
        },
        "no expert at all": usual | {"expert_ids": torch.full_like(ids, -1).int()},
        "no choices": random_experts(device, tokens, top_k=0),
        "one expert": random_experts(device, tokens, experts=1, top_k=1),
        "gpt-oss": random_experts(device, tokens, interleaved=True, dtype=torch.half, **GPT_OSS),
        "no gate": random_experts(device, tokens, gated=False, activation="relu2", biases=()),
    }


def random_weights(shape, device, format):
    return (random_quantized if format in RECIPES else random_four_bit)(shape, device, format)


def quantized_experts(device, tokens, format):
    block = random_moe(device, tokens, 128, 128, experts=5)
    return block | {name: random_weights(block[name].shape, device, format) for name in STACKS[:2]}


def build(block, **keywords):
    weights = {name: value for name, value in block.items() if name not in TOKENS}
    return tilepipe.ParallelMoe(**weights | keywords)


def call(parallel, block):
    return parallel(*(block[name] for name in TOKENS))


def error_slack(format):
    """These recipes round the activations to FP8 too, which the reference does not."""
    return 2 * ROUNDING_ERROR / 8e-3 if str(format).startswith("fp8") else 1.0


def assert_matches(result, block, format=None):
    expected = moe_reference(block | {name: exact_values(block[name]) for name in STACKS[:2]})
    served = (expected != 0).any(1)
    assert (result.shape, result.dtype) == (expected.shape, block["x"].dtype)
    assert (result[~served] == 0).all()
    assert_close(result[served], expected[served], error_slack(format))
