"""Starting PyTorch's ranks such that nothing listens beyond loopback."""

import atexit
import os
import subprocess
import sys
import tempfile
import time

from tests.resuming import run_together
from tests.support import ROOT

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
}


def torchrun(ranks, *arguments, timeout=240, meanwhile=lambda launcher: None):
    """The script gets `--init-method URL` last. The stores are files: TCP ones listen anywhere."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent"]
        command += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [*map(str, arguments), "--init-method", f"file://{folder}/ranks"]
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            try:
                meanwhile(launcher)
                output, errors = launcher.communicate(timeout=timeout)
            except BaseException:
                launcher.terminate()  # it takes its ranks along
                raise
        return subprocess.CompletedProcess(command, launcher.returncode, output, errors)


def torch_job(size, run=run_together):
    """A launcher, as in `tests/resuming.py`. Each process calls `join`."""

    def launch(*arguments):
        with tempfile.TemporaryDirectory() as folder:
            job = {"TEST_TORCH_JOB": f"file://{folder}/ranks", "WORLD_SIZE": str(size)}
            job["LOCAL_WORLD_SIZE"] = str(size)
            ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
            return run(arguments, [os.environ | _ENVIRONMENT | job | r for r in ranks])

    return launch


def join(init_method=None, size=None, timeout=None):
    """Sets up the process group, by default that of `torch_job`.

    PyTorch aborts a process if one of gloo's threads lets go of its last tensors while Python shuts
    down, even after `destroy_process_group`. So the exit first gives those threads a second.
    """
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), size or int(os.environ["WORLD_SIZE"])
    init_method = init_method or os.environ["TEST_TORCH_JOB"]
    dist.init_process_group("gloo", init_method, timeout, size, rank)
    atexit.register(time.sleep, 1)
