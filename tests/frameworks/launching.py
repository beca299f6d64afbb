"""Starting JAX processes on the CPU, such that nothing listens or looks beyond loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support import ROOT


def jax_job(processes, devices):
    """A launcher, as in `tests/resuming.py`. Each process has so many devices, and calls `join`."""

    def launch(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        children = [
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=environment | {"TEST_JAX_JOB": f"{address} {processes} {rank}"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(processes)
        ]

        def outcome(child):
            try:
                output = child.communicate(timeout=300)
            finally:
                if child.returncode != 0:  # as a cluster's launcher would
                    for each in children:
                        each.kill()
            return subprocess.CompletedProcess(child.args, child.returncode, *output)

        with ThreadPoolExecutor(processes) as pool:
            return list(pool.map(outcome, children))

    return launch


def join():
    import jax

    address, processes, rank = os.environ["TEST_JAX_JOB"].split()
    if int(processes) > 1:
        jax.distributed.initialize(
            address,
            int(processes),
            int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
