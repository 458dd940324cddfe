"""Ranks that run every case of collective_cases.py: many_ranks.py cpu|gloo|nccl STORE_FILE.

They are forked after the imports, which take seconds. With gloo and nccl they share the GPUs.
"""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
import zlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from collective_cases import Rank, cases_for

TIME_LIMIT_S = 200


def run_cases(transport, store_file, index, world):
    """Reports each case by name, and goes on after a failure."""
    faulthandler.dump_traceback_later(TIME_LIMIT_S, exit=True)
    torch.set_num_threads(1)
    if transport == "nccl":
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"tilepipe-test-host-{index}"
    if transport != "cpu":
        torch.cuda.set_device(index % torch.cuda.device_count())
    store = dist.FileStore(store_file, world)
    dist.init_process_group("gloo", store=store, rank=index, world_size=world)
    backend = "nccl" if transport == "nccl" else "gloo"
    for name, (size, case, timeout_s) in cases_for(transport).items():
        dist.barrier()
        # The last ranks, so that a rank's place in the group is not its place in the world.
        members = list(range(world - size, world))
        group = dist.new_group(members, timedelta(seconds=timeout_s), backend)
        if index not in members:
            continue
        torch.manual_seed(zlib.crc32(name.encode()))
        start, verdict = time.monotonic(), "passed"
        try:
            case(Rank(transport, group, members.index(index), size))
        except (Exception, pytest.fail.Exception):
            verdict = f"FAILED\n{traceback.format_exc()}"
        elapsed_s = time.monotonic() - start
        print(f"rank {index}, {elapsed_s:.1f} s, {name}: {verdict}\n", end="", flush=True)


def main(transport, store_file):
    world = max(size for size, *_ in cases_for(transport).values())
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_cases, args=(transport, store_file, i, world)) for i in range(world)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
