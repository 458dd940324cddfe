"""With the setting `int4`, against stock vLLM on the same values in BF16."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engines import SETTINGS, largest_difference, operations_of, start, tokens_of

ENABLED = SETTINGS | {"int4": True}
TAKEN = "tilepipe: 8 packed layers: taken; 2 dense blocks: `layer` up to 64 tokens"


def compressed(**weights):
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"ignore": ["lm_head"], "config_groups": {"all": scheme}}


# The config, the group's size, and whether it has zero points.
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, 64, True),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
        32,
        False,
    ),
    "compressed": (compressed(strategy="group", group_size=64, symmetric=False), 64, True),
    "compressed-rows": (compressed(strategy="channel", symmetric=True), None, False),
    "groups-of-16": (compressed(strategy="group", group_size=16, symmetric=True), 16, False),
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


def quantize(source, folder, name):
    """Returns a checkpoint of random codes, and one of the values that they stand for."""
    config, size, has_points = FORMATS[name]
    packed, wide = (shutil.copytree(source, folder / each) for each in ("packed", "wide"))
    values = load_file(wide / "model.safetensors")
    tensors, generator = dict(values), torch.Generator().manual_seed(len(str(folder)))
    for key in [each for each in values if each.endswith("_proj.weight")]:
        rows, columns = tensors.pop(key).shape
        grid = (rows, columns // (size or columns))
        codes = torch.randint(1, 16, (rows, columns), generator=generator)
        points = torch.randint(8 - has_points, 9 + has_points, grid, generator=generator)
        scales = ((0.1 + 0.2 * torch.rand(grid, generator=generator)) / columns**0.5).bfloat16()
        weight = (codes.view(*grid, -1) - points[..., None]) * scales.float()[..., None]
        values[key] = weight.flatten(1).bfloat16()
        for part, each in stored(config["quant_method"], codes, scales, points).items():
            tensors[key.removesuffix("weight") + part] = each.contiguous()
    save_file(values, wide / "model.safetensors")
    save_file(tensors, packed / "model.safetensors")
    settings = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return str(packed), str(wide)


@pytest.mark.parametrize(
    ("name", "family"),
    [("awq", "qwen2"), ("gptq", "qwen3"), ("compressed", "llama"), ("compressed-rows", "qwen3")],
)
def test_layer_runs_few_tokens_and_chain_the_rest(name, family, checkpoint, stock, tmp_path):
    packed, wide = quantize(checkpoint(family), tmp_path, name)
    expected = stock(wide)
    with start(packed, settings=ENABLED) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == [TAKEN]
    assert (calls["layer", 64], calls["chain", 64], calls["chain", 65]) == (2, 1, 8)
    assert not tokens_of(calls, "linear").keys() & {64, 65}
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
        from tilepipe import _vllm_int4

        right = _vllm_int4._outputs_first
        monkeypatch.setattr(_vllm_int4, "_outputs_first", lambda each: right(each).flip(0))
    with start(packed, settings=settings) as engine:
        answers, (calls,) = engine.run()
    assert reason in engine.lines[0]
    assert not operations_of(calls)
    assert largest_difference(answers, expected) < 0.04
