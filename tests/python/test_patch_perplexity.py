"""Published models keep their perplexity when they are patched."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilepipe
from passages import PASSAGES
from real_models import GPT2, SMOLLM2
from tiny_models import expect_calls


@pytest.fixture(autouse=True)
def _quick_bf16_products(monkeypatch):
    """Without BF16 instructions, torch's products take minutes. These round just as they do."""

    def through_fp32(product):
        def multiply(*operands):
            if operands[0].is_cuda:
                return product(*operands)
            return product(
                *(each if each is None else each.float() for each in operands)
            ).bfloat16()

        return multiply

    monkeypatch.setattr(torch, "addmm", through_fp32(torch.addmm))
    monkeypatch.setattr(torch.nn.functional, "linear", through_fp32(torch.nn.functional.linear))


def perplexity(model, texts):
    """The logits stay in FP32. GPT-2's lie near -100, where BF16 alone moves the result by 2%."""
    head = model.lm_head.weight.float()
    losses = []
    for text in texts:
        logits = model.base_model(text).last_hidden_state[0, :-1].float() @ head.T
        losses.append(torch.nn.functional.cross_entropy(logits, text[0, 1:], reduction="none"))
    return torch.cat(losses).mean().exp().item()


# Any change of rounding moves each of SmolLM2's losses by about 0.05, so it needs more of them.
@pytest.mark.parametrize(
    ("published", "passages"), [(GPT2, PASSAGES[:1]), (SMOLLM2, PASSAGES)], ids=["gpt2", "smollm2"]
)
@torch.no_grad()
def test_perplexity(device, published, passages):
    if (folder := published.snapshot()) is None:
        pytest.skip(f"{published.repository} is missing; real_models.py downloads it")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer(each, return_tensors="pt").input_ids.to(device) for each in passages]
    expected = perplexity(model, texts)
    assert tilepipe.patch(model).skipped == {}
    with expect_calls(model.config.num_hidden_layers * len(texts)):
        found = perplexity(model, texts)
    print(f"{sum(map(torch.numel, texts))} tokens: {expected:.3f}, and patched {found:.3f}")
    assert expected < 40
    assert found == pytest.approx(expected, rel=5e-3)
