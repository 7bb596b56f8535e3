"""Two gloo ranks on loopback. Each runs a file as a program, once for all its checks, since imports take the time."""

import os
import subprocess
import sys
from datetime import timedelta

import torch.distributed as dist

RANKS = 2


def logs_of_ranks(program, folder):
    """What each rank printed."""
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(RANKS))
    paths, processes = [folder / f"{rank}.log" for rank in range(RANKS)], []
    try:
        for rank, path in enumerate(paths):
            with path.open("w") as log:
                command = [sys.executable, program, (folder / "store").as_uri()]
                variables = os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        for process in processes:
            process.wait(timeout=600)
    finally:
        for process in processes:
            process.kill()
    return [path.read_text() for path in paths]


def assert_passed(check, logs):
    assert all(f"passed {check.__name__}\n" in log for log in logs), "\n".join(logs)


def run_as_rank(checks):
    dist.init_process_group("gloo", sys.argv[1], timedelta(minutes=3), world_size=RANKS, rank=int(os.environ["RANK"]))
    for check in checks:
        check()
        print("passed", check.__name__, flush=True)
    dist.destroy_process_group()
