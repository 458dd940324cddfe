"""Published models keep their perplexity when they are patched."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilepipe
from real_models import MODELS
from tiny_models import expect_calls

# Abraham Lincoln's address at Gettysburg, 19 November 1863. It is in the public domain.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure. We are met on a great battle-field of that war. We have come "
    "to dedicate a portion of that field, as a final resting place for those who here gave their "
    "lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow "
    "this ground. The brave men, living and dead, who struggled here, have consecrated it, far "
    "above our poor power to add or detract. The world will little note, nor long remember what we "
    "say here, but it can never forget what they did here. It is for us the living, rather, to be "
    "dedicated here to the unfinished work which they who fought here have thus far so nobly "
    "advanced. It is rather for us to be here dedicated to the great task remaining before us, "
    "that from these honored dead we take increased devotion to that cause for which they gave the "
    "last full measure of devotion, that we here highly resolve that these dead shall not have "
    "died in vain, that this nation, under God, shall have a new birth of freedom, and that "
    "government of the people, by the people, for the people, shall not perish from the earth."
)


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


@pytest.mark.parametrize("published", MODELS, ids=lambda model: model.name)
@torch.no_grad()
def test_perplexity(device, published):
    if (folder := published.snapshot()) is None:
        pytest.skip(f"{published.repository} is missing; real_models.py downloads it")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    text = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids.to(device)
    expected = model(text, labels=text).loss.exp().item()
    assert tilepipe.patch(model).skipped == {}
    with expect_calls(model.config.num_hidden_layers):
        found = model(text, labels=text).loss.exp().item()
    print(f"{published.name}, {text.numel()} tokens: {expected:.3f}, and patched {found:.3f}")
    assert expected < 40
    assert found == pytest.approx(expected, rel=5e-3)
