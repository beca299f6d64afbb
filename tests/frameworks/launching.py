"""Starting JAX processes on the CPU, such that nothing listens or looks beyond loopback."""

import os
import socket
import sys

from tests.resuming import run_together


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
        jobs = (f"{address} {processes} {rank}" for rank in range(processes))
        return run_together(arguments, [environment | {"TEST_JAX_JOB": job} for job in jobs])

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
