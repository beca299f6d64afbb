"""Killing an example in the middle of a save, and resuming it, under any launcher.

An example takes `FOLDER --steps N --save-every N`, and keeps a manager's steps in the folder. A
launcher is a function that runs `python ARGUMENTS...` in one or more processes, and returns their
`CompletedProcess`es. This module is what it runs: it arms the kill, and then runs the example.
"""

import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ckpt
from tests.support import ROOT, assert_same

STEPS, SAVE_EVERY = 12, 3


def alone(*arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return [subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)]


def run_together(arguments, environments):
    """One process for each environment."""
    children = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for environment in environments
    ]

    def outcome(child):
        try:
            output = child.communicate(timeout=300)
        finally:
            if child.returncode != 0:  # as a cluster's launcher would
                for each in children:
                    each.kill()
        return subprocess.CompletedProcess(child.args, child.returncode, *output)

    with ThreadPoolExecutor(len(children)) as pool:
        return list(pool.map(outcome, children))


class Example:
    """`folder` may be a URL on S3, if the example finds the server by its environment."""

    def __init__(self, name, folder, storage_options=None):
        self._script, self.folder = ROOT / "examples" / name, folder
        self._options = {"storage_options": storage_options}

    def finish(self, launch=alone):
        """Run to the end, from the latest step if any, and give the last step's tensors."""
        for run in self._run(launch, "never"):
            assert run.returncode == 0, run.stderr
        assert ckpt.CheckpointManager(self.folder, **self._options).latest == STEPS
        return ckpt.load(self.folder, **self._options)

    def kill_while_saving(self, step, launch=alone):
        """The step's data is written by then, and its index is about to be put in place."""
        runs = self._run(launch, f"ckpt-{step}.index")
        assert any("killed in mid-save" in run.stderr for run in runs), [r.stderr for r in runs]
        assert self._files(f"ckpt-{step}.*")
        assert ckpt.CheckpointManager(self.folder, **self._options).latest == step - SAVE_EVERY

    def _files(self, pattern):
        return ckpt.fs.glob(f"{self.folder}/{pattern}", **self._options)

    def _run(self, launch, fatal_file):
        """A run that started afresh would end with the same bits, but would rewrite these steps."""
        earlier = {
            file: ckpt.fs.stat(file, **self._options) for file in self._files("ckpt-*.index")
        }
        options = "--steps", STEPS, "--save-every", SAVE_EVERY
        runs = launch("-m", "tests.resuming", fatal_file, self._script, self.folder, *options)
        assert {file: ckpt.fs.stat(file, **self._options) for file in earlier} == earlier
        return runs


def assert_resumes_to_the_same_bits(name, folder, launch=alone):
    """Returns the last step's tensors."""
    expected = Example(name, folder / "unbroken").finish(launch)
    broken = Example(name, folder / "broken")
    broken.kill_while_saving(3 * SAVE_EVERY, launch)
    assert_same(broken.finish(launch), expected)
    return expected


def _main():
    fatal_file, *sys.argv = sys.argv[1:]

    def kill_before(path):
        if Path(os.fsdecode(path)).name == fatal_file:
            print("killed in mid-save", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def kill_at_commit(event, arguments):
        if event in ("os.rename", "os.link"):
            kill_before(arguments[1])

    sys.addaudithook(kill_at_commit)
    if sys.argv[1].startswith("s3://"):
        from botocore.handlers import BUILTIN_HANDLERS

        event = "before-parameter-build.s3.PutObject"
        BUILTIN_HANDLERS.append((event, lambda params, **_: kill_before(params["Key"])))
    if "TEST_JAX_JOB" in os.environ:
        from tests.frameworks.launching import join

        join()
    if "TEST_TORCH_JOB" in os.environ:
        from tests.distributed.launching import join

        join()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
