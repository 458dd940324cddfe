"""One process for each device: shared memory on the CPU, CUDA IPC and NCCL."""

import sys
from pathlib import Path

import pytest

from backends import require_hopper
from group_cases import cases_for
from processes import LOOPBACK_ONLY, run_with_descendants

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel_mlp.py"


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("transport", ["cpu", "cuda-ipc", "cuda-nccl"])
def test_two_processes(transport, tmp_path):
    """Starting a pair takes seconds, so one pair runs many cases."""
    if transport != "cpu":
        require_hopper()
    transport = transport.removeprefix("cuda-")
    script = Path(__file__).with_name("group_ranks.py")
    command = [sys.executable, script, transport, tmp_path / "store"]
    process = run_with_descendants(command, LOOPBACK_ONLY | {"NCCL_DEBUG": "WARN"}, 220)
    print(process.stdout)
    failed = [
        name
        for name in cases_for(transport)
        if process.stdout.count(f" s, {name}: passed") != (1 if name == "killed" else 2)
    ]
    assert not failed, f"these cases did not pass on both ranks: {failed}"
    assert process.returncode == 0


@pytest.mark.slow
def test_the_torchrun_example(tiled_device):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr", "127.0.0.1", "--nproc-per-node", "2", EXAMPLE]
    flags = ["--cpu"] if tiled_device == "cpu" else []
    process = run_with_descendants([*command, *flags], LOOPBACK_ONLY)
    assert process.returncode == 0, process.stdout
    for rank in range(2):
        assert process.stdout.count(f" as rank {rank} of 2: ") == 2, process.stdout
    assert process.stdout.count(f") on {tiled_device}") == 4, process.stdout
