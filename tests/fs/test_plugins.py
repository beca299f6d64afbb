"""Plugins as their authors meet them: installed, found through an entry point, and tested."""

import re
import shutil

import pytest

from tests.installing import install, python
from tests.servers import ROOT

EXAMPLE = ROOT / "examples/sqlite_plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the example, beside some faulty plugins."""
    site = install(EXAMPLE, tmp_path_factory)
    for name in ["one", "two"]:
        (folder := site / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        points = f"[ckpt.filesystems]\nbroken{name} = missing:Class\ntwice = {name}:Class\n"
        (folder / "entry_points.txt").write_text(points)
    return site


@pytest.mark.heavy
def test_the_example_passes_the_suite(site, long_mode):
    shutil.copy(EXAMPLE / "test_ckpt_sqlite.py", site)
    quick = [] if long_mode else ["-k", "not more_than_one_page"]  # SQLite syncs each of its files
    result = python("-m", "pytest", "-q", *quick, "test_ckpt_sqlite.py", site=site)
    assert re.search(r"^\d\d passed", result.stdout, re.M), result.stdout


@pytest.mark.heavy
def test_the_example_is_loaded_when_needed_and_holds_a_checkpoint(site):
    code = """
import sys, ckpt
from tests.fs.test_checkpoints import check_saving
assert {"sqlite", "brokenone"} <= set(ckpt.fs.schemes()) and "ckpt_sqlite" not in sys.modules
for url in ["brokenone://a", "twice://a"]:
    try:
        ckpt.fs.exists(url)
    except ckpt.Error as error:
        print(error)
check_saving("sqlite://runs", {"database": "runs.db"})
"""
    result = python("-c", code, site=site)
    assert result.returncode == 0, result.stderr
    broken, twice = result.stdout.splitlines()
    assert "missing:Class" in broken
    assert "one:Class, two:Class" in twice
    assert (site / "runs.db").stat().st_size > 9_600_000


def test_the_docs_show_the_example_as_it_is():
    page = (ROOT / "docs/guides/filesystem-plugin.md").read_text()
    assert (EXAMPLE / "ckpt_sqlite.py").read_text().partition("\n\n")[2] in page


def test_a_plugin_that_does_nothing_fails_the_suite(tmp_path):
    (tmp_path / "test_idle.py").write_text("""
import io, pytest
from ckpt import fs
from ckpt.testing import Conformance

class Draft(io.BytesIO):
    commit = abort = io.BytesIO.close

class Idle(fs.FileSystem):
    def stat(self, path): return fs.Stat()
    def children(self, path): return []
    def read_into(self, path, offset, buffer): return 0
    def create(self, path): return Draft()
    def delete(self, path): pass

fs.register("idle", Idle())

class TestIdle(Conformance):
    @pytest.fixture
    def url(self): return "idle://folder"
""")
    summary = python("-m", "pytest", "-q", "--tb=no", site=tmp_path).stdout.splitlines()[-1]
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (failed|passed)", summary)}
    assert counts["failed"] > 10 * counts.get("passed", 0)
