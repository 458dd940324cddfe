"""Runs child processes side by side, under one time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
}


def run_together(jobs, timeout_s=100):
    """Each job is a command and its extra environment. Returns the finished processes."""

    def run(job):
        command, environment = job
        return subprocess.run(
            command,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout_s,
        )

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def run_with_descendants(command, environment, timeout_s=100):
    """Runs a process that may start others. All of them end with it, or at the time limit."""
    # With a pipe, a descendant that lived on would hold up the reader.
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun's workers have their own groups, and it ends them.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return subprocess.CompletedProcess(command, process.wait(), output.read())


def run_alone(function, *arguments):
    """Calls a test module's function in a new Python, for what may crash or spoil CUDA."""
    code = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
        f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    )
    process = run_with_descendants([sys.executable, "-c", code], {})
    assert process.returncode == 0, process.stdout


def assert_client_passed(process, context=""):
    report = f"{process.args} {context}\n{process.stdout}"
    assert process.returncode == 0, report
    assert "the results are right" in process.stdout, report
