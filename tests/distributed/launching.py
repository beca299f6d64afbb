"""Starting torchrun such that nothing listens beyond loopback."""

import os
import subprocess
import sys
import tempfile

from tests.support import ROOT


def torchrun(ranks, *arguments, timeout=240):
    """The script gets `--init-method URL` last. The stores are files: TCP ones listen anywhere."""
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent"]
        command += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [*map(str, arguments), "--init-method", f"file://{folder}/ranks"]
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            try:
                output, errors = launcher.communicate(timeout=timeout)
            except BaseException:
                launcher.terminate()  # it takes its ranks along
                raise
        return subprocess.CompletedProcess(command, launcher.returncode, output, errors)
