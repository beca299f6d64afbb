"""Installing an example plugin with pip, outside the checkout, and running Python beside it."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT


def python(*arguments, site):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)


def install(example, tmp_path_factory):
    # A new venv may have a setuptools that cannot build wheels by itself.
    found = find_spec("setuptools")
    builds = found and Path(found.origin).with_name("command").joinpath("bdist_wheel.py").exists()
    if not (find_spec("pip") and builds):
        pytest.skip("needs pip, and setuptools 70.1 or later")
    site, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
    shutil.copytree(example, source, dirs_exist_ok=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    result = python("-m", "pip", "install", *offline, "--target", site, source, site=site)
    assert result.returncode == 0, result.stderr
    return site
