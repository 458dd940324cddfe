"""Which calls the default route leaves to cuBLASLt."""

import pytest
import torch

import tilepipe
from blocks import assert_close, assert_right, assert_same_bits, random_mlp, reference
from tilepipe import Options, _testing


def backend_of(block, **options):
    return _testing.route(**block, options=Options(**options)).backend


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "expected"),
    [(256, 1024, 3072, "cublaslt"), (128, 4096, 14336, "hopper"), (8192, 1024, 3072, "hopper")],
)
def test_the_quicker_one_runs(decode_gpu, tokens, hidden, intermediate, expected):
    block = random_mlp(decode_gpu, tokens, hidden, intermediate)
    assert backend_of(block) == expected
    assert_right(block)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "hopper"},
        {"scheduler": "dynamic"},
        {"batch_invariant": True},
        {"pipelined": False},
        {"max_sms": 100},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_keep_the_own_kernel(decode_gpu, options):
    assert backend_of(random_mlp(decode_gpu, 256, 1024, 3072), **options) == "hopper"


def test_a_workspace_without_room_for_cublaslt_serves_the_own_kernel(decode_gpu):
    block, own = random_mlp(decode_gpu, 777, 3584, 18944), Options(kernel="hopper")
    size = _testing.workspace_size(**block, options=own)
    assert size < _testing.workspace_size(**block)
    workspace = torch.empty(size, dtype=torch.uint8, device=decode_gpu)
    assert_same_bits(_testing.mlp(**block, workspace=workspace), tilepipe.mlp(**block, options=own))


def test_a_workspace_for_many_tokens_serves_fewer_on_either_route(decode_gpu):
    block = random_mlp(decode_gpu, 8192, 1024, 3072)
    size = _testing.workspace_size(**block)
    workspace = torch.empty(size, dtype=torch.uint8, device=decode_gpu)
    for tokens in (1, 65, 256, 1000, 4000, 8000):
        fewer = block | {"x": block["x"][:tokens]}
        assert_close(_testing.mlp(**fewer, workspace=workspace), reference(fewer))
