"""ParallelMoe and layer in a process group. One set of ranks runs all of a transport's cases."""

import dataclasses
import functools
import sys
from pathlib import Path

import pytest
import torch

import tilepipe
from backends import require_hopper
from collective_cases import cases_for
from expert_layers import ROUTERS, random_expert_layer
from layers import random_layer, route
from processes import LOOPBACK_ONLY, run_with_descendants
from tilepipe import _routing

TRANSPORTS = {"cpu": "cpu", "gloo": "cuda-gloo", "nccl": "cuda-nccl"}


@pytest.fixture(scope="module")
def ranks_on(tmp_path_factory):
    @functools.cache
    def run(transport):
        script, store = Path(__file__).with_name("many_ranks.py"), tmp_path_factory.mktemp("store")
        command = [sys.executable, script, transport, store / "file"]
        return run_with_descendants(command, LOOPBACK_ONLY, 220)

    return run


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("transport", "name"),
    [
        pytest.param(transport, name, id=f"{label}-{name}")
        for transport, label in TRANSPORTS.items()
        for name in cases_for(transport)
    ],
)
def test_ranks(ranks_on, transport, name):
    if transport != "cpu":
        require_hopper()
    process = ranks_on(transport)
    survivors = cases_for(transport)[name][0] - (name == "a_killed_rank")
    assert process.stdout.count(f" s, {name}: passed") == survivors, process.stdout
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("name", ROUTERS)
def test_a_rank_routes_ties_and_nan_as_one_device_does(device, name):
    router = random_expert_layer(device, 1, top_k=3, router=ROUTERS[name])["block"].router
    # Equal experts, also across groups.
    tied = {
        key: each[[0, 1, 1, 0] * 2] for key, each in vars(router).items() if torch.is_tensor(each)
    }
    router = dataclasses.replace(router, **tied)
    values = torch.randn(9, 192, device=device).bfloat16()
    values[0, 0] = torch.nan
    ids, weights = _routing.route(values, router)
    expected_ids, expected_weights, _ = route(values[1:].double(), router)
    assert ids[1:].equal(expected_ids)
    assert weights[1:].allclose(expected_weights.float(), rtol=1e-4)
    assert ids[0].tolist() == [0, 1, 2]


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="layer: group is 0, but must be a torch"):
        tilepipe.layer(**random_layer("cpu", 1), group=0)
