"""Rule 6: bad input is refused before any launch, with the operation, the values and the rule."""

import copy
import dataclasses
import pickle

import pytest
import torch

import tilepipe
from blocks import (
    EXTRAS,
    assert_close,
    assert_right,
    call,
    call_overridden,
    least_workspace,
    poisoned_output,
    random_chain,
    random_mlp,
    reference,
)
from guards import assert_guards_intact, poisoned_bytes
from tilepipe import _testing

TENSORS = ["x", "up", "down", *EXTRAS, "out"]


@pytest.fixture
def block(device):
    block = random_mlp(device, 6, 64, 96, extras=EXTRAS)
    return block | {"out": poisoned_output(block)}


def assert_refused(block, changes, error, message):
    operation = "chain" if "weights" in block else "mlp"
    with pytest.raises(error, match=rf"^tilepipe\.{operation}: .*{message}"):
        call(block | changes)
    assert block["out"].isnan().all()


@pytest.mark.parametrize("name", TENSORS)
def test_a_value_that_is_no_tensor(block, name):
    message = f"{name} is of type list, but must be a torch.Tensor"
    assert_refused(block, {name: block[name].tolist()}, TypeError, message)


@pytest.mark.parametrize("name", ["x", "up", "down"])
def test_a_missing_tensor(block, name):
    assert_refused(block, {name: None}, TypeError, f"{name} is of type NoneType")


@pytest.mark.parametrize("name", TENSORS)
def test_a_wrong_dtype(block, name):
    message = f"{name} is torch.float32, but must be torch.bfloat16 or torch.float16"
    assert_refused(block, {name: block[name].float()}, TypeError, message)
    message = f"{name} is torch.float16.* must have one dtype"
    assert_refused(block, {name: block[name].half()}, TypeError, message)


@pytest.mark.parametrize("name", TENSORS)
def test_a_device_that_has_no_back_end(block, name):
    message = f"{name} is on meta, but must be on the CPU or a CUDA device"
    if name == "x":
        message = f"up is on {block['up'].device} and x is on meta"
    assert_refused(block, {name: block[name].to("meta")}, ValueError, message)


@pytest.mark.parametrize("name", TENSORS)
def test_mixed_devices(gpu_backend, name):
    block = random_mlp("cuda", 6, extras=EXTRAS) | {"options": gpu_backend.options}
    block["out"] = poisoned_output(block)
    assert_refused(block, {name: block[name].cpu()}, ValueError, f"{name} is on cpu.* one device")


def test_a_tensor_without_dense_storage(block):
    class Wrapper(torch.Tensor):
        """Like a DTensor, it has a shape but no memory of its own."""

        @classmethod
        def __torch_dispatch__(cls, *arguments):
            raise AssertionError("a refused tensor was used")

    up = block["up"]
    wrapper = torch.Tensor._make_wrapper_subclass(
        Wrapper, up.shape, dtype=up.dtype, device=up.device
    )
    assert_refused(block, {"up": wrapper}, TypeError, "up .* must be a dense tensor")
    assert_refused(block, {"up": up.to_sparse()}, TypeError, "up has the layout torch.sparse_coo")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x", [], r"x has the shape \[\], but must be \[\.\.\., hidden\]"),
        ("x", [6, 65], r"up is \[96, 64\], but must be \[out, 65\]"),
        ("up", [64, 96], r"up is \[64, 96\], but must be \[out, 64\]"),
        ("up", [1, 96, 64], r"up has the shape \[1, 96, 64\], but .* two dimensions"),
        ("down", [64, 95], r"down is \[64, 95\], but must be \[out, 96\]"),
        ("down", [96], r"down has the shape \[96\], but .* two dimensions"),
        ("gate", [95, 64], r"gate is \[95, 64\], but must be \[96, 64\]"),
        ("up_bias", [64], "up_bias has 64 values, but must have 96"),
        ("up_bias", [1, 96], r"up_bias has the shape \[1, 96\], but .* one dimension"),
        ("gate_bias", [1], "gate_bias has 1 values, but must have 96"),
        ("down_bias", [96], "down_bias has 96 values, but must have 64"),
        ("residual", [6, 63], r"residual is \[6, 63\], but must be \[6, 64\]"),
        ("residual", [64], r"residual has the shape \[64\], but .* \[6, 64\]"),
        ("residual", [2, 3, 64], r"residual has the shape \[2, 3, 64\], but .* \[6, 64\]"),
        ("out", [7, 64], r"out has the shape \[7, 64\], but .* \[6, 64\]"),
        ("out", [6, 96], r"out is \[6, 96\], but must be \[6, 64\]"),
    ],
    ids=lambda value: "" if isinstance(value, str) and " " in value else str(value),
)
def test_a_wrong_shape(block, name, shape, message):
    assert_refused(block, {name: block["x"].new_zeros(shape)}, ValueError, message)


@pytest.mark.parametrize("name", TENSORS)
def test_a_view_that_is_negated_by_a_flag(block, name):
    """As z.conj().imag is. Its memory holds the opposite values."""
    pairs = torch.stack([block[name]] * 2, -1)
    negated = torch._neg_view(pairs)[..., 1]
    assert_refused(block, {name: negated}, ValueError, f"{name} is a negated view")


def test_a_tensor_of_a_transform(block):
    with pytest.raises(TypeError, match=r"tilepipe\.mlp: x is .* inside a torch\.func transform"):
        torch.vmap(lambda x: call(block | {"x": x}))(block["x"][None])


@pytest.mark.parametrize("value", [True, torch.tensor(0.5)], ids=["bool", "Tensor"])
def test_a_norm_eps_that_is_no_number(block, value):
    """A tensor on a GPU would synchronise the host."""
    message = f"norm_eps is of type {type(value).__name__}, but must be a number"
    assert_refused(block, {"norm_eps": value}, TypeError, message)


def test_a_gate_bias_without_a_gate(block):
    assert_refused(block, {"gate": None}, ValueError, "gate_bias was given, but needs a gate")


@pytest.mark.parametrize("clamp", [{"limit": 7.0}, {"alpha": 1.702}, {"up_offset": 1.0}], ids=str)
def test_a_clamp_without_a_gate(block, clamp):
    changes = {"gate": None, "gate_bias": None} | clamp
    assert_refused(block, changes, ValueError, "limit, alpha or up_offset .* needs a gate")


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("limit", -1.0, ValueError),
        ("limit", float("nan"), ValueError),
        ("limit", "7", TypeError),
        ("alpha", 0.0, ValueError),
        ("alpha", float("inf"), ValueError),
        ("alpha", None, TypeError),
        ("up_offset", float("nan"), ValueError),
        ("up_offset", True, TypeError),
    ],
)
def test_a_bad_clamp(block, name, value, error):
    message = f"{name} (is )?{value:g}" if error is ValueError else f"{name} is of type"
    assert_refused(block, {name: value}, error, message)


def test_an_unknown_activation(block):
    assert_refused(block, {"activation": "swish"}, ValueError, "swish.*gelu_tanh")
    assert_refused(block, {"activation": torch.nn.SiLU()}, TypeError, "SiLU, but must be a str")


def test_options_of_another_type(block):
    assert_refused(block, {"options": {"pipelined": False}}, TypeError, "must be an Options")


@pytest.mark.parametrize("name", TENSORS[:-1])
def test_out_overlapping_an_operand(block, name):
    memory = block["x"].new_full((96 * 64 + 8,), torch.nan)
    overlapping = memory[8 : 8 + block[name].numel()].view_as(block[name])
    block["out"] = memory[: 6 * 64].view(6, 64)
    assert_refused(block, {name: overlapping}, ValueError, f"overlaps {name} ")


def test_out_overlapping_itself(block):
    assert_refused(block, {"out": block["out"][:1].expand(6, 64)}, ValueError, "overlap itself")
    batched = {name: block[name].view(2, 3, 64) for name in ("x", "residual")}
    batched["out"] = block["out"][:3].expand(2, 3, 64)
    assert_refused(block, batched, ValueError, "must not overlap")


def test_a_bad_chain(device):
    block = random_chain(device, 6, [64, 96, 64])
    block["out"] = poisoned_output(block)
    first, second = block["weights"]
    for weights, error, message in [
        ([], ValueError, "got 0 weights, but takes 1 to 8"),
        ([first, second] * 5, ValueError, "got 10 weights, but takes 1 to 8"),
        ([first, first], ValueError, r"weights\[1\] is \[96, 64\], but must be \[out, 96\]"),
        ([first, second.half()], TypeError, r"weights\[1\] is torch.float16"),
        ([first, None], TypeError, r"weights\[1\] is of type NoneType"),
        (first, ValueError, r"weights\[0\] has the shape \[64\]"),
        (3, TypeError, "weights is of type int, but must be a sequence of tensors"),
        (first[0, 0], TypeError, "weights is of type Tensor, but must be a sequence"),
        (tilepipe.quantize(first, "mxfp8"), TypeError, "QuantizedTensor, but must be a sequence"),
    ]:
        assert_refused(block, {"weights": weights}, error, message)
        with torch.autocast(device, torch.bfloat16, enabled="sequence" in message):
            assert_refused(block, {"weights": weights}, error, message)
        with pytest.raises(error, match=message):
            tilepipe.tune_chain(**block | {"weights": weights})


def test_a_workspace_that_is_too_small(backend):
    block = random_mlp(backend.device, 6, 64, 96, extras=EXTRAS)
    block |= {"out": poisoned_output(block), "options": backend.options}
    needed = least_workspace(block)
    assert needed <= _testing.workspace_size(**block)
    workspace = poisoned_bytes(needed - 1, block["x"].device)
    with pytest.raises(ValueError, match=f"workspace has {needed - 1} bytes .* at least {needed}"):
        call_overridden(block, workspace=workspace)
    assert block["out"].isnan().all()

    workspace = poisoned_bytes(needed, block["x"].device)
    assert_close(call_overridden(block, workspace=workspace), reference(block))
    assert_guards_intact(workspace)


def test_a_call_after_a_refused_one_is_right(block):
    assert_refused(block, {"down": block["up"]}, ValueError, "down is")
    out = block.pop("out")
    assert_right(block, out=out)


@pytest.mark.parametrize(
    ("field", "value", "error", "rule"),
    [
        ("scheduler", "greedy", ValueError, "greedy.*single_tile"),
        ("scheduler", None, TypeError, "scheduler is None, but must be a str"),
        ("kernel", "ampere", ValueError, "ampere.*cublaslt"),
        ("pipelined", "no", TypeError, "pipelined is 'no', but must be a bool"),
        ("max_sms", 0, ValueError, "max_sms is 0, but must be at least 1"),
        ("max_sms", 1.5, TypeError, "max_sms is 1.5, but must be an int"),
        ("max_sms", True, TypeError, "max_sms is True, but must be an int"),
        ("timeout_s", 0, ValueError, "timeout_s is 0, but must be positive"),
        ("timeout_s", float("nan"), ValueError, "timeout_s is nan, but must be .* finite"),
        ("timeout_s", float("inf"), ValueError, "timeout_s is inf, but must be .* finite"),
        ("on_timeout", "ignore", ValueError, "on_timeout is 'ignore', but must be one of: error"),
        ("timeout_s", "1", TypeError, "timeout_s is '1', but must be a number"),
    ],
)
def test_bad_options(field, value, error, rule):
    with pytest.raises(error, match=rf"^tilepipe\.Options: .*{rule}"):
        tilepipe.Options(**{field: value})


def test_options_are_a_frozen_value(device):
    options = tilepipe.Options(scheduler="dynamic", max_sms=10**12, timeout_s=1e30)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.max_sms = 0
    with pytest.raises(ValueError, match="max_sms is -1"):
        dataclasses.replace(options, max_sms=-1)
    block = random_mlp(device, 6)
    for twin in (copy.deepcopy(options), pickle.loads(pickle.dumps(options))):
        assert {twin} == {options}
        assert_close(call(block, options=twin), reference(block))
