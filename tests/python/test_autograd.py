"""Where there is no derivative, autograd is never left to believe otherwise."""

import pytest
import torch
from torch.autograd import forward_ad

import tilepipe
from blocks import assert_close, call, random_chain, random_mlp, reference
from operators import OperatorCalls, compiled, each_operation, expected_of, random_block, run

NO_BACKWARD = r"tilepipe\.(chain|grouped_gemm) has no backward pass"


def as_parameters(block, names):
    return block | {name: torch.nn.Parameter(block[name]) for name in names}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_constants_outside_grad_mode(device, mode):
    block = as_parameters(random_mlp(device, 6), ["up", "gate", "down"])
    with mode():
        for out in (None, torch.empty_like(block["x"])):
            result = call(block, out=out)
            assert not result.requires_grad
            assert_close(result, reference(block))


def test_constants_give_a_constant(device):
    assert not call(random_mlp(device, 6)).requires_grad


@pytest.mark.parametrize("writes_out", [False, True])
def test_a_compiled_call_runs_and_only_its_backward_pass_raises(device, writes_out):
    block = as_parameters(random_block("chain", device, 6), ["x"])

    def function(block):
        return run("chain", block, out=torch.empty_like(block["x"]) if writes_out else None)

    result = compiled(function, device)(block)
    assert_close(result, expected_of(block))
    # With a path around the call, backward() would succeed if the result were a constant.
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        (result.sum() + block["x"].sum()).backward()


def test_backward_raises_through_compiled_groups(device):
    block = random_chain(device, 6, [64, 64, 64])
    weights = [block["weights"][0], torch.nn.Parameter(block["weights"][1])]
    results = compiled(tilepipe.grouped_gemm, device)([block["x"]] * 2, weights)
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        results[1].sum().backward()


def test_an_out_operator_refuses_what_requires_grad():
    block = random_mlp("cpu", 6)
    with OperatorCalls() as recorded:
        call(block, out=torch.empty_like(block["x"]))
    ((operator, (x, *rest), _),) = recorded.calls
    with pytest.raises(RuntimeError, match="no backward pass, but an argument requires grad"):
        operator(torch.nn.Parameter(x), *rest)


def test_a_second_derivative_raises(device):
    block = as_parameters(random_mlp(device, 6), ["x", "up"])
    (gradient,) = torch.autograd.grad(call(block).sum(), block["x"], create_graph=True)
    with pytest.raises(RuntimeError, match=r"tilepipe\.mlp has no second derivative"):
        (gradient.sum() + block["up"].sum()).backward()


@each_operation
def test_a_tangent_is_refused(operation):
    block = random_block(operation, "cpu", 6)
    with forward_ad.dual_level():
        assert_close(run(operation, block), expected_of(block))
        block["x"] = forward_ad.make_dual(block["x"].clone(), torch.ones_like(block["x"]))
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            run(operation, block)


def test_backward_raises_through_a_chain(device):
    block = random_chain(device, 6, [64, 64, 64])
    block["weights"][1] = torch.nn.Parameter(block["weights"][1])
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        call(block).sum().backward()


@pytest.mark.parametrize("part", [slice(None), slice(1, 3)], ids=["viewable", "copied_back"])
def test_backward_raises_through_the_tensor_that_out_views(device, part):
    block = as_parameters(random_chain(device, 8, [128, 64, 128]), ["x"])
    block["x"] = block["x"].view(2, 4, -1)[:, part]
    whole = block["x"].new_zeros(2, 4, 128)
    assert_close(call(block, out=whole[:, part]), reference(block))
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        whole.sum().backward()


def test_overwriting_a_tensor_replaces_its_history(device):
    block = random_chain(device, 6, [64, 64])
    state = torch.nn.Parameter(block["x"]) * 2
    call(block | {"x": state}, out=state)
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        state.sum().backward()


def test_a_leaf_that_requires_grad_is_not_overwritten(device):
    block = random_mlp(device, 6)
    leaf = torch.nn.Parameter(torch.zeros_like(block["x"]))
    for out in (leaf, leaf[:]):
        with pytest.raises(ValueError, match="leaf that requires grad"):
            call(block, out=out)
    assert not leaf.any()


@pytest.mark.parametrize("part", [slice(None), slice(1, 3)], ids=["viewable", "copied_back"])
def test_overwriting_a_saved_tensor_is_noticed(device, part):
    block = random_mlp(device, 8)
    saved = block["x"].clone().view(2, 4, -1)
    loss = (torch.nn.Parameter(torch.ones_like(saved)) * saved).sum()
    with torch.no_grad():
        call(block | {"x": saved[:, part]}, out=saved[:, part])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
