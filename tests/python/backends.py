"""Which routes this machine can test."""

import os
from typing import NamedTuple

import pytest
import torch

import tilepipe
from tilepipe import _testing

SCHEDULERS = ["single_tile", "static", "dynamic"]
# With TILEPIPE_PORTABLE=1 the same GPU tests run the portable kernel, in child processes too.
OWN_KERNEL = "portable" if os.environ.get("TILEPIPE_PORTABLE") == "1" else "hopper"
# On a Hopper, two kernels can take a dense call of up to 64 tokens. The CPU runs both schedules.
HOPPER_KERNELS = ["decode", "hopper"]
OWN_KERNELS = HOPPER_KERNELS if OWN_KERNEL == "hopper" else [OWN_KERNEL]
GPU_BACKENDS = [f"cuda-{kernel}" for kernel in (*OWN_KERNELS, "cublaslt")]
BACKENDS = [*(f"cpu-{kernel}" for kernel in HOPPER_KERNELS), *GPU_BACKENDS]

each_kernel = pytest.mark.parametrize(
    "options",
    [
        pytest.param(tilepipe.Options(kernel=kernel), id=kernel)
        for kernel in (HOPPER_KERNELS if OWN_KERNEL == "hopper" else ["auto"])
    ],
)


def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if _testing.gpu_count() == 0:
        pytest.skip("this build of tilepipe cannot use the GPU")


def require_hopper():
    require_gpu()
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is not a Hopper")


def require_own_kernel():
    (require_hopper if OWN_KERNEL == "hopper" else require_gpu)()


def require_decode_kernel():
    require_hopper()
    if OWN_KERNEL != "hopper":
        pytest.skip("the portable kernel takes every call")


def sm_count(device):
    """The CPU stands in for a GPU with a few SMs."""
    return 6 if device == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count


def sized(device, *, cpu, gpu):
    """The CPU gets a smaller case of the same test."""
    return cpu if device == "cpu" else gpu


class Backend(NamedTuple):
    device: str
    options: tilepipe.Options

    @classmethod
    def named(cls, name):
        device, kernel = name.split("-")
        if device == "cuda":
            (require_hopper if kernel in HOPPER_KERNELS else require_gpu)()
        return cls(device, tilepipe.Options(kernel=kernel))
