"""The portable kernel by its name. With TILEPIPE_PORTABLE=1 every other GPU test runs it too."""

import json
import subprocess

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, require_gpu
from blocks import DTYPES, EXTRAS, assert_right, assert_same_bits, random_mlp
from experts import assert_moe_right, moe_with_rows
from guards import placed
from plans import uniform_plan
from tilepipe import _testing

PORTABLE = tilepipe.Options(kernel="portable")


@pytest.fixture(params=["cuda"])
def gpu(request):
    require_gpu()
    return request.param


def test_the_cpu_takes_the_name_and_ignores_it():
    block = random_mlp("cpu", 5)
    assert _testing.route(**block, options=PORTABLE).backend == "cpu"
    assert_right(block, options=PORTABLE)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_every_shape_of_the_main_loop(gpu, layout, dtype):
    for tokens in (3, 50, 300, 3000):
        block = random_mlp(gpu, tokens, 1032, 2056, extras=EXTRAS, dtype=dtype)
        block |= {name: placed(block[name], layout) for name in ("gate", "up", "down")}
        assert _testing.route(**block, options=PORTABLE).backend == "portable"
        assert_right(block, options=PORTABLE)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize(("layout", "width"), [("dense", 144), ("dense", 256), ("transposed", 256)])
@pytest.mark.parametrize("hidden", [64, 128, 200, 1032])
def test_both_rings_of_the_widest_tile(gpu, hidden, layout, width, dtype):
    """An odd stagger_slots takes the two slots of GPUs with little shared memory."""
    block = random_mlp(gpu, 333, hidden, 456, outputs=712, extras=EXTRAS, dtype=dtype)
    block |= {name: placed(block[name], layout) for name in ("gate", "up", "down")}
    plans = [uniform_plan(tile_width=width, stagger_slots=slots) for slots in (0, 1)]
    assert_same_bits(*(assert_right(block, plan=plan, options=PORTABLE) for plan in plans))


def test_transposed_rows_that_end_inside_sixteen_bytes(gpu):
    """They are read in place, and their padding must not reach a result."""
    block = random_mlp(gpu, 70, 128, 203, outputs=77, extras=EXTRAS)
    for name in ("gate", "up", "down"):
        outputs, inputs = block[name].shape
        padded = block[name].new_full((inputs, outputs + -outputs % 8), torch.nan)
        block[name] = padded[:, :outputs].copy_(block[name].T).T
    assert_right(block, options=PORTABLE)


def test_experts_with_few_and_many_tokens(gpu):
    block = moe_with_rows(gpu, [3, 0, 300, 40, 100], 264, 328)
    assert _testing.route(**block, options=PORTABLE).backend == "portable"
    assert_moe_right(block, options=PORTABLE)


@pytest.mark.slow
def test_selftest_checks_and_times_each_scheduler(cli, gpu):
    command = [cli, "selftest", "--suite", "portable", "--json", "-"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    (suite,) = json.loads(process.stdout)["suites"]
    assert {check["status"] for check in suite["checks"]} == {"passed"}
    assert {check["subject"] for check in suite["checks"] if check["latency_us"]} == {*SCHEDULERS}
