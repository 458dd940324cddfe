"""Builds the CUDA code in cuda/ and calls it."""

import contextlib
import ctypes
import shutil
import subprocess
import time
from functools import cached_property
from pathlib import Path

import pytest
import torch

SOURCES = Path(__file__).with_name("cuda")
HEADERS = Path(__file__).parents[2] / "include"


def find_cuda_tool(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


def loaded_library():
    """The libtilepipe.so that this process runs, whether it is installed or in a build tree."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return next(Path(line[line.index("/") :]) for line in mappings if "/libtilepipe.so" in line)


class CudaHelpers:
    def __init__(self, directory):
        self._directory = directory

    @cached_property
    def client_program(self):
        """A small client of the C++ API. It starts far quicker than Python with torch."""
        folder = loaded_library().parent
        link = [f"-L{folder}", "-ltilepipe", f"-Xlinker=-rpath,{folder}"]
        return self._compile("client.cu", "client", f"-I{HEADERS}", *link)

    def copy_late(self, target, source, delay_us):
        """Lets the next kernel on the current stream start, and only then sleeps and copies."""
        arguments = (target.data_ptr(), source.data_ptr(), target.nbytes, delay_us * 1000)
        self._call("copy_late", *arguments, torch.cuda.current_stream().cuda_stream)

    @contextlib.contextmanager
    def holding_sms(self, count, stream, limit_s=5):
        """Keeps that many SMs to itself. Fails if the body was still running at the time limit."""
        state = torch.zeros(2 + count, dtype=torch.int32, pin_memory=True)
        release, expired, arrived = state[:1], state[1:2], state[2:]
        pointers = (release.data_ptr(), expired.data_ptr(), arrived.data_ptr())
        self._call("hold_sms", count, *pointers, limit_s * 10**9, stream.cuda_stream)
        try:
            deadline = time.monotonic() + 30
            while not arrived.all():
                assert not stream.query(), "the blocker's blocks were never all resident"
                assert time.monotonic() < deadline, "the blocker never started"
            yield
        finally:
            release.fill_(1)
            stream.synchronize()
        assert not expired.item(), "the work only ended once the blocker had given up"

    def partition_stream(self, sms):
        """A stream of a green context, and the SMs it really has. Both last until exit."""
        stream, granted = ctypes.c_void_p(), ctypes.c_uint()
        addresses = (ctypes.addressof(stream), ctypes.addressof(granted))
        self._call("make_partition_stream", torch.cuda.current_device(), sms, *addresses)
        return torch.cuda.ExternalStream(stream.value), granted.value

    @cached_property
    def _neighbours(self):
        shared = ("-shared", "-Xcompiler=-fPIC", "-lcuda")
        return ctypes.CDLL(str(self._compile("neighbours.cu", "neighbours.so", *shared)))

    def _compile(self, source, name, *flags):
        target = self._directory / name
        command = [find_cuda_tool("nvcc"), "-std=c++20", "-arch=sm_90", SOURCES / source]
        subprocess.run([*command, "-o", target, *flags], check=True, timeout=100)
        return target

    def _call(self, name, *arguments):
        """Every parameter of these functions is a pointer or a 64-bit integer."""
        status = getattr(self._neighbours, name)(*map(ctypes.c_int64, arguments))
        assert status == 0, f"{name} failed with CUDA error {status}"
