"""FlopCounterMode counts an operator as it counts the same products in PyTorch."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilepipe
from tiny_models import difference, make_model, random_text

TOKENS, HIDDEN, INTERMEDIATE = 6, 32, 48
PRODUCT = 2 * TOKENS * HIDDEN * INTERMEDIATE


def random(*shape):
    return torch.randn(shape).bfloat16()


def flops_of(call, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        call(*arguments, **keywords)
    return counter.get_total_flops()


def test_each_operator():
    x, up, down = random(2, 3, HIDDEN), random(INTERMEDIATE, HIDDEN), random(HIDDEN, INTERMEDIATE)
    gate = tilepipe.quantize(up, "fp8_row")
    assert flops_of(tilepipe.mlp, x, up, down, activation="relu", out=x.clone()) == 2 * PRODUCT
    assert flops_of(tilepipe.mlp, x, up, down, activation="silu", gate=gate) == 3 * PRODUCT
    assert flops_of(tilepipe.chain, x, [up, down, up]) == 3 * PRODUCT
    assert flops_of(tilepipe.grouped_gemm, [x, x[0]], [up, up]) == 1.5 * PRODUCT
    parts = {
        "out_proj": tilepipe.Linear(down),
        "norm": tilepipe.Norm(random(HIDDEN)),
        "block": tilepipe.Mlp(up, down, activation="relu"),
        "next_proj": (tilepipe.Linear(up), tilepipe.Linear(up)),
    }
    assert flops_of(tilepipe.layer, random(2, 3, INTERMEDIATE), x, **parts) == 5 * PRODUCT


@pytest.mark.parametrize(("is_frozen", "backward"), [(False, 8), (True, 5)])
def test_experts_count_only_the_chosen_in_both_passes(is_frozen, backward):
    x = random(TOKENS, HIDDEN).requires_grad_()
    gate_up = random(5, 2 * INTERMEDIATE, HIDDEN).requires_grad_(not is_frozen)
    down = random(5, HIDDEN, INTERMEDIATE).requires_grad_(not is_frozen)
    weights, ids = torch.rand(TOKENS, 5).topk(2)

    def step():
        tilepipe.moe(x, gate_up, down, ids, weights, activation="silu").sum().backward()

    assert flops_of(step) == 2 * (3 + backward) * PRODUCT


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
def test_a_checkpointed_step_multiplies_no_more_when_patched(tiled_device, model_type):
    model = make_model(model_type, tiled_device, num_experts_per_tok=4).train()
    model.config._experts_implementation = "eager"
    unchecked, text = copy.deepcopy(model), random_text(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    reference = copy.deepcopy(model)
    tilepipe.patch(model, strict=True)
    tilepipe.patch(unchecked, strict=True)

    def step(each):
        each(text, labels=text, use_cache=False).loss.backward()

    assert flops_of(step, model) <= flops_of(step, reference)
    step(unchecked)
    for found, expected in zip(model.parameters(), unchecked.parameters(), strict=True):
        assert difference(found.grad, expected.grad) < 1e-2
