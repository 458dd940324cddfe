"""moe and grouped_gemm refuse bad input before any launch. grouped_gemm has no gradient."""

import re

import pytest
import torch

import tilepipe
from blocks import least_workspace
from experts import random_groups, random_moe
from guards import poisoned, poisoned_bytes


def changing(name, change):
    return lambda block: {name: change(block[name])}


def giving(**keywords):
    return lambda block: keywords


def too_many_experts(block):
    return {name: block[name][:1].expand(2049, -1, -1) for name in ("gate_up", "down")}


def ids_inside_out(block):
    return {"expert_ids": block["out"].view(torch.int32)[:, :2]}


MOE_TYPE_ERRORS = {
    "x is torch.float32": changing("x", torch.Tensor.float),
    "down is torch.float16 and x is torch.bfloat16": changing("down", torch.Tensor.half),
    "expert_ids is of type list": changing("expert_ids", torch.Tensor.tolist),
    "expert_ids is torch.int16, but must be torch.int32 or torch.int64": changing(
        "expert_ids", torch.Tensor.short
    ),
    "expert_weights is torch.float16, but must be torch.bfloat16 or torch.float32": changing(
        "expert_weights", torch.Tensor.half
    ),
    "expert_weights is of type NoneType": giving(expert_weights=None),
    "gated is of type int, but must be a bool": giving(gated=1),
    "limit is of type str, but must be a number": giving(limit="7"),
    "alpha is of type Tensor, but must be a number": giving(alpha=torch.ones(())),
    "options is 'dynamic'": giving(options="dynamic"),
}
MOE_VALUE_ERRORS = {
    "gate_up has the shape [384, 128], but": changing("gate_up", lambda v: v[0]),
    "gate_up is [3, 384, 128], but must be [4, 384, 128]": changing("gate_up", lambda v: v[:3]),
    "gate_up is [4, 128, 384], but must be [4, 384, 128]": changing("gate_up", lambda v: v.mT),
    "gate_up is [4, 384, 128], but must be [4, 192, 128]": giving(gated=False),
    "gate_up has 2049 experts, but may have 2048": too_many_experts,
    "expert_ids is [5, 2], but must be [6, 2]": changing("expert_ids", lambda v: v[:5]),
    "expert_ids has the shape [6], but": changing("expert_ids", lambda v: v[:, 0]),
    "expert_ids has the shape [2, 3, 2], but": changing("expert_ids", lambda v: v.view(2, 3, 2)),
    "expert_ids is on meta": changing("expert_ids", lambda v: v.to("meta")),
    "expert_weights is [6, 1], but must be [6, 2]": changing("expert_weights", lambda v: v[:, :1]),
    "down_bias has the shape [128], but": changing("down_bias", lambda v: v[0]),
    "down_bias is [4, 64], but must be [4, 128]": changing("down_bias", lambda v: v[:, :64]),
    "limit is -1": giving(limit=-1),
    "limit is nan": giving(limit=float("nan")),
    "alpha 0": giving(alpha=0),
    "up_offset inf": giving(up_offset=float("inf")),
    "need a gate": lambda b: {"gate_up": b["gate_up"][:, :192], "gated": False, "limit": 7},
    "swish": giving(activation="swish"),
    "out is [6, 64], but must be [6, 128]": changing("out", lambda v: v[:, :64]),
    "overlaps gate_up": lambda block: {"out": block["gate_up"][3, -6:]},
    "overlaps expert_ids": ids_inside_out,
}


@pytest.mark.parametrize("message", [*MOE_TYPE_ERRORS, *MOE_VALUE_ERRORS])
def test_moe_refuses(tiled_device, message):
    block = random_moe(tiled_device, 6, biases=["down_bias"])
    block["out"] = out = poisoned(6, 128, block["x"])
    error = TypeError if message in MOE_TYPE_ERRORS else ValueError
    with pytest.raises(error, match=f"^tilepipe.moe: .*{re.escape(message)}"):
        tilepipe.moe(**block | (MOE_TYPE_ERRORS | MOE_VALUE_ERRORS)[message](block))
    assert out.isnan().all()


def test_moe_refuses_a_workspace_that_it_cannot_use(tiled_device):
    block = random_moe(tiled_device, 6)
    memory = poisoned_bytes(2 * tilepipe.moe_workspace_size(**block), tiled_device)
    with pytest.raises(ValueError, match=r"workspace has \d+ bytes"):
        tilepipe.moe(**block, workspace=memory[: least_workspace(block) - 1])
    with pytest.raises(ValueError, match="workspace has gaps"):
        tilepipe.moe(**block, workspace=memory[::2])
    with pytest.raises(TypeError, match="workspace is"):
        tilepipe.moe(**block, workspace=bytearray(len(memory)))
    inside = memory.view(torch.bfloat16)[: block["x"].numel()].view_as(block["x"])
    with pytest.raises(ValueError, match="overlap"):
        tilepipe.moe(**block | {"x": inside}, workspace=memory)


def test_moe_refuses_what_a_gpu_cannot_do(hopper):
    block = random_moe(hopper, 6)
    with pytest.raises(ValueError, match="expert_ids is on cpu and x is on cuda"):
        tilepipe.moe(**block | {"expert_ids": block["expert_ids"].cpu()})
    with pytest.raises(ValueError, match="kernel is 'cublaslt'"):
        tilepipe.moe(**block, options=tilepipe.Options(kernel="cublaslt"))


def second(name, change):
    return changing(name, lambda pair: [pair[0], change(pair[1])])


GROUP_TYPE_ERRORS = {
    "inputs is of type int, but must be a sequence of tensors": giving(inputs=3),
    "inputs is of type Tensor, but must be a sequence": giving(inputs=torch.tensor(3)),
    "weights is of type QuantizedTensor, but must be a sequence": changing(
        "weights", lambda pair: tilepipe.quantize(torch.stack(pair), "fp8_row")
    ),
    "outs[1] is of type NoneType": second("outs", lambda v: None),
    "weights[1] is of type NoneType": second("weights", lambda v: None),
    "outs[1] is torch.float16 and inputs[1] is": second("outs", torch.Tensor.half),
    "inputs[1] is torch.float16 and inputs[0] is": lambda groups: {
        name: [pair[0], pair[1].half()] for name, pair in groups.items()
    },
}
GROUP_VALUE_ERRORS = {
    "got 2 inputs, 1 weights and 2 outputs": changing("weights", lambda pair: pair[:1]),
    "got 2 inputs, 2 weights and 0 outputs": giving(outs=[]),
    "weights[1] has the shape [64], but": second("weights", lambda v: v[0]),
    "in group 1: the weight is [64, 8], but": second("weights", lambda v: v[:, :8]),
    "in group 1: out is [6, 8], but must be [6, 64]": second("outs", lambda v: v[:, :8]),
    "overlaps an operand of group 0": changing("outs", lambda pair: [pair[0], pair[0]]),
    "overlaps an operand of group 1": lambda groups: {"outs": groups["inputs"][::-1]},
}


@pytest.mark.parametrize("message", [*GROUP_TYPE_ERRORS, *GROUP_VALUE_ERRORS])
def test_grouped_gemm_refuses(tiled_device, message):
    groups = random_groups(tiled_device, [(6, 64, 64)] * 2)
    groups["outs"] = outs = [poisoned(6, 64, x) for x in groups["inputs"]]
    error = TypeError if message in GROUP_TYPE_ERRORS else ValueError
    changes = (GROUP_TYPE_ERRORS | GROUP_VALUE_ERRORS)[message](groups)
    with pytest.raises(error, match=f"^tilepipe.grouped_gemm: .*{re.escape(message)}"):
        tilepipe.grouped_gemm(**groups | changes)
    assert torch.cat(outs).isnan().all()


def test_only_the_groups_that_need_a_gradient_refuse_one():
    groups = random_groups("cpu", [(6, 64, 64)] * 2)
    groups["weights"][1].requires_grad_()
    constant, tied = tilepipe.grouped_gemm(**groups)
    assert not constant.requires_grad
    with pytest.raises(RuntimeError, match=r"tilepipe\.grouped_gemm has no backward pass"):
        tied.sum().backward()
