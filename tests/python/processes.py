"""Runs child processes side by side, under one time limit."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor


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


def assert_client_passed(process, context=""):
    report = f"{process.args} {context}\n{process.stdout}"
    assert process.returncode == 0, report
    assert "the results are right" in process.stdout, report
