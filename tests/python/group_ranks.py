"""Two ranks that run every case of group_cases.py: group_ranks.py cpu|ipc|nccl STORE_FILE.

Rank 0 starts rank 1, so the process that it stops and kills is its own child.
"""

import faulthandler
import os
import subprocess
import sys

TIME_LIMIT_S = 200


def main(transport, store_file, rank="0"):
    faulthandler.dump_traceback_later(TIME_LIMIT_S, exit=True)
    child = subprocess.Popen([sys.executable, *sys.argv, "1"]) if rank == "0" else None
    if transport == "nccl":
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"tilepipe-test-host-{rank}"
    # Importing torch takes seconds, which the ranks now spend side by side.
    from group_cases import run_cases

    try:
        run_cases(transport, store_file, int(rank), child)
    finally:
        if child is not None:
            child.kill()
            child.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
