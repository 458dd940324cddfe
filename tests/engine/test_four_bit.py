"""With the setting `four_bit`, against stock vLLM on the same values in BF16."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import VOCABULARY
from engines import SETTINGS, largest_difference, operations_of, start, tokens_of
from library_checkpoints import save_gpt_oss

ENABLED = SETTINGS | {"four_bit": True}
WIDE = ["lm_head", "re:.*gate$"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
TAKEN = "tilepipe: 8 packed linears: taken; 2 dense blocks: `layer` up to 32 tokens"


def compressed(format="pack-quantized", inputs=None, **weights):
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": WIDE}
    return config | {"config_groups": {"all": scheme | {"input_activations": inputs}}}


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# The config, the group's size, and whether it has zero points.
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, 64, True),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
        32,
        False,
    ),
    "compressed": (compressed(strategy="group", group_size=64, symmetric=False), 64, True),
    "compressed-32": (compressed(strategy="group", group_size=32, symmetric=True), 32, False),
    "compressed-rows": (compressed(strategy="channel", symmetric=True), None, False),
    "groups-of-16": (compressed(strategy="group", group_size=16, symmetric=True), 16, False),
    "nvfp4": (compressed("nvfp4-pack-quantized", NVFP4 | {"dynamic": "local"}, **NVFP4), 16, False),
    "modelopt-fp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.gate"]},
        16,
        False,
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", **MXFP4), 32, False),
}


def words(codes, order=range(8)):
    """Packs along the rows."""
    nibbles = codes.unflatten(1, (-1, 8))[..., list(order)].long()
    return (nibbles << 4 * torch.arange(8)).sum(-1).int()


def stored(method, codes, scales, points):
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        codes, points = words(codes.T, order), words(points.T, order)
        return {"qweight": codes, "qzeros": points, "scales": scales.T}
    if method == "gptq":
        return {"qweight": words(codes).T, "qzeros": words(points.T - 1), "scales": scales.T}
    tensors = {"packed": words(codes), "scale": scales, "shape": torch.tensor(codes.shape)}
    if (points != 8).any():
        tensors["zero_point"] = words(points.T).T
    return {f"weight_{name}": each for name, each in tensors.items()}


def random_int4(name, grid, columns):
    """A matrix's values, and its tensors by the ends of their names."""
    config, _, has_points = FORMATS[name]
    codes = torch.randint(1, 16, (grid[0], columns))
    points = torch.randint(8 - has_points, 9 + has_points, grid)
    scales = ((0.1 + 0.2 * torch.rand(grid)) / columns**0.5).bfloat16()
    values = (codes.view(*grid, -1) - points[..., None]) * scales.float()[..., None]
    return values, stored(config["quant_method"], codes, scales, points)


def random_fp4(name, grid, columns):
    codes, factor = torch.randint(16, (grid[0], columns)), torch.tensor(0.003)
    exponents = torch.randint(2, 4, grid)
    scales, data = exponents.exp2(), words(codes).view(torch.uint8)
    if name == "mxfp4":
        factor, tensors = 2**-8, {"weight_packed": data, "weight_scale": (119 + exponents).byte()}
    else:
        tensors = {"weight_scale": scales.to(torch.float8_e4m3fn)}
    if name == "nvfp4":
        tensors |= {"weight_packed": data, "weight_global_scale": 1 / factor[None]}
        tensors["input_global_scale"] = torch.ones(1)
    elif name == "modelopt-fp4":
        tensors |= {"weight": data, "weight_scale_2": factor, "input_scale": torch.ones(())}
    return E2M1[codes].view(*grid, -1) * (factor * scales)[..., None], tensors


def quantize(source, folder, name):
    """Returns a checkpoint of random codes, and one of the values that they stand for."""
    config, size, _ = FORMATS[name]
    packed, wide = (shutil.copytree(source, folder / each) for each in ("packed", "wide"))
    values = load_file(wide / "model.safetensors")
    tensors = dict(values)
    torch.manual_seed(len(folder.name))
    for key in [each for each in values if each.endswith("_proj.weight")]:
        rows, columns = tensors.pop(key).shape
        make = random_fp4 if "fp4" in name else random_int4
        weight, parts = make(name, (rows, columns // (size or columns)), columns)
        values[key] = weight.flatten(1).bfloat16()
        for part, each in parts.items():
            tensors[key.removesuffix("weight") + part] = each.contiguous()
    save_file(values, wide / "model.safetensors")
    save_file(tensors, packed / "model.safetensors")
    settings = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return str(packed), str(wide)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("awq", "qwen2"),
        ("gptq", "qwen3"),
        ("compressed", "llama"),
        ("compressed-rows", "qwen3"),
        ("nvfp4", "qwen3"),
        ("modelopt-fp4", "qwen2"),
        ("mxfp4", "qwen3"),
    ],
)
def test_layer_runs_few_tokens_and_chain_the_rest(name, family, checkpoint, stock, tmp_path):
    packed, wide = quantize(checkpoint(family), tmp_path, name)
    expected = stock(wide)
    with start(packed, settings=ENABLED) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == [TAKEN]
    assert (calls["layer", 32], calls["chain", 32], calls["chain", 33]) == (2, 1, 8)
    assert not tokens_of(calls, "linear").keys() & {32, 33}
    assert largest_difference(answers, expected) < 0.04


@pytest.mark.parametrize("name", ["awq", "gptq", "compressed-32", "nvfp4", "modelopt-fp4"])
def test_experts(name, checkpoint, stock, tmp_path):
    packed, wide = quantize(checkpoint("qwen3_moe"), tmp_path, name)
    expected = stock(wide)
    with start(packed, settings=ENABLED) as engine:
        answers, (calls,) = engine.run()
    assert "2 packed expert layers: taken" in engine.lines[0]
    assert (calls["moe", 32], calls["moe", 80]) == (2, 2)
    assert largest_difference(answers, expected) < 0.04


def test_gpt_oss(stock, tmp_path):
    """Each token takes every expert, as rounding would otherwise change a close choice."""
    save_gpt_oss(tmp_path, vocab_size=VOCABULARY, num_experts_per_tok=4, head_dim=64)
    expected = stock(str(tmp_path))
    with start(str(tmp_path), settings=ENABLED) as engine:
        answers, (calls,) = engine.run()
    assert "2 packed expert layers: taken" in engine.lines[0]
    assert calls["moe", 80] == 2
    assert largest_difference(answers, expected) < 0.04


def test_a_reload_under_inductor(checkpoint, stock, tmp_path):
    first, _ = quantize(checkpoint("qwen3"), tmp_path / "first", "awq")
    second, wide = quantize(checkpoint("qwen3"), tmp_path / "second", "awq")
    expected, compilation = stock(wide), {"mode": 3, "backend": "inductor"}
    with start(first, settings=ENABLED, compilation_config=compilation) as engine:
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        answers, _ = engine.run()
    assert engine.lines == [TAKEN]
    assert largest_difference(answers, expected) < 0.04


def test_two_ranks(checkpoint, stock, tmp_path):
    packed, wide = quantize(checkpoint("llama"), tmp_path, "compressed")
    expected = stock(wide)
    with start(packed, settings=ENABLED, tensor_parallel_size=2) as engine:
        answers, ranks = engine.run()
    assert [operations_of(calls) for calls in ranks] == 2 * [{"mlp", "chain"}]
    assert largest_difference(answers, expected) < 0.04


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("awq", SETTINGS, "has repacked the weights"),
        ("groups-of-16", ENABLED, "the groups have 16 columns"),
        ("gptq", ENABLED, "the result differs from the engine's"),
    ],
    ids=["not-asked", "groups", "another-order"],
)
def test_layers_that_stay(name, settings, reason, checkpoint, stock, tmp_path, monkeypatch):
    packed, wide = quantize(checkpoint("qwen3"), tmp_path, name)
    expected = stock(wide)
    if "differs" in reason:
        from tilepipe import _vllm_packed_linears

        right = _vllm_packed_linears._outputs_first
        monkeypatch.setattr(
            _vllm_packed_linears, "_outputs_first", lambda each: right(each).flip(0)
        )
    with start(packed, settings=settings) as engine:
        answers, (calls,) = engine.run()
    assert reason in engine.lines[0]
    assert not operations_of(calls)
    assert largest_difference(answers, expected) < 0.04
