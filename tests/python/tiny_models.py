"""Small transformers models and blocks with random weights, and a count of tilepipe's calls."""

import contextlib
import copy
import importlib
import itertools
from unittest import mock

import torch
import transformers

import tilepipe

HIDDEN, INTERMEDIATE, LAYERS, EXPERTS, TOP_K = 64, 128, 2, 4, 2
SIZES = {
    "vocab_size": 96,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "moe_intermediate_size": INTERMEDIATE,
    "shared_expert_intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}


def randomize(module, device, dtype=torch.bfloat16):
    """Biases too, and large enough for the blocks to weigh as much as the residual stream."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.12)
        else:
            torch.nn.init.uniform_(parameter, 0.2, 1.0)
    return module.to(device, dtype).eval()


def make_model(model_type, device="cpu", **settings):
    """A setting of None takes away one of `SIZES`."""
    kept = {
        name: value
        for name, value in (SIZES | settings).items()
        if settings.get(name, 0) is not None
    }
    config = transformers.AutoConfig.for_model(model_type, **kept)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), device)


def make_block(model_type, class_name, *arguments, device="cpu", **settings):
    """One module of a model whose whole is slow to make. Its config keeps the other defaults."""
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    for name, value in (SIZES | {"n_routed_experts": EXPERTS} | settings).items():
        with contextlib.suppress(AttributeError):
            setattr(config, name, value)
    config._experts_implementation = "eager"
    source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return randomize(getattr(source, class_name)(config, *arguments), device)


def random_text(model, length=9):
    return torch.randint(1, SIZES["vocab_size"], (2, length), device=model.device)


def random_inputs(block, tokens=9, scale=1.0, width=HIDDEN):
    """What a dense block or a layer's experts take."""
    device = next(itertools.chain(block.parameters(), block.buffers())).device
    x = (scale * torch.randn(tokens, width, device=device)).bfloat16()
    if not hasattr(block, "has_gate"):
        return (x,)
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    return x, ids, weights


def run_in_fp32(block, inputs):
    """transformers' own code, on a copy."""
    reference = copy.deepcopy(block).float()
    tilepipe.unpatch(reference)
    return reference(inputs[0].float(), *inputs[1:])


def difference(result, expected):
    assert result.shape == expected.shape
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


@contextlib.contextmanager
def expect_calls(count):
    """Agreement with transformers means nothing if transformers did the work."""
    finished = []

    def counting(operation):
        def call(*arguments, **keywords):
            result = operation(*arguments, **keywords)
            finished.append(operation)
            return result

        return call

    with mock.patch.multiple(tilepipe, mlp=counting(tilepipe.mlp), moe=counting(tilepipe.moe)):
        yield
    assert len(finished) == count


@torch.no_grad()
def assert_runs_right(block, scale=1.0):
    inputs = random_inputs(block, scale=scale)
    with expect_calls(1):
        result = block(*inputs)
    assert result.dtype == inputs[0].dtype
    assert difference(result, run_in_fp32(block, inputs)) < 8e-3
