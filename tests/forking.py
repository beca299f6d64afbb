"""A server that does the slow imports once, and forks the processes of each job."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tests.support import ROOT

_SETTINGS = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


@contextmanager
def forking(*modules):
    """Gives a function like `run_together` of `tests/resuming.py`, for `-m MODULE ...`."""

    def run(arguments, environments):
        with tempfile.TemporaryDirectory() as folder:
            logs = [Path(folder, str(number)) for number in range(len(environments))]
            job = [arguments[1:], [each | _SETTINGS for each in environments], logs]
            print(json.dumps(job, default=str), file=server.stdin, flush=True)
            codes = json.loads(server.stdout.readline())
            return [
                subprocess.CompletedProcess(arguments, code, "", log.read_text())
                for code, log in zip(codes, logs, strict=True)
            ]

    with subprocess.Popen(
        [sys.executable, "-m", "tests.forking", *modules],
        cwd=ROOT,
        env=os.environ | _SETTINGS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:
        try:
            yield run
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _start(arguments, environment, log):
    if child := os.fork():
        return child
    try:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        os.dup2(2, 1)
        os.environ.update(environment)
        sys.argv = list(map(str, arguments))
        runpy.run_module(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        import_module(module)
    for line in sys.stdin:
        arguments, environments, logs = json.loads(line)
        codes = {_start(arguments, *each): None for each in zip(environments, logs, strict=True)}
        while None in codes.values():
            child, status = os.wait()
            codes[child] = os.waitstatus_to_exitcode(status)
            for other in [each for each, code in codes.items() if status and code is None]:
                os.kill(other, signal.SIGKILL)  # as a cluster's launcher would
        print(json.dumps(list(codes.values())), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
