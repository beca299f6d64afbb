"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order as one program, in a folder that holds the fixtures. The commands of an
`sh` block must succeed, and those of a `console` block must print what is shown. A comment above a
block may say `not run`, or `needs: torch` for the heavy tests.
"""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from tests.support import FIXTURES, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n+)?^```(python|sh|console)\n(.*?)^```", re.M | re.S)
#: Commands run inside the page's process, since an interpreter for each would take much longer.
PRELUDE = """
def _command(line, shown=None):
    import contextlib, io, os, shlex
    from ckpt_cli.main import main

    printed, status = io.StringIO(), 0
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main(shlex.split(line, comments=True)[1:])
        except SystemExit as exit:
            status = exit.code
    printed = printed.getvalue().replace(os.getcwd(), "/src/ckpt")
    assert not status if shown is None else printed == shown, f"{line}\\n{printed}"
"""


class Block(NamedTuple):
    note: str
    language: str
    text: str

    @property
    def needs(self):
        return self.note.split()[1:] if self.note.startswith("needs:") else []

    @property
    def code(self):
        if self.language == "python":
            return self.text
        if self.language == "console":
            line, _, shown = self.text.removeprefix("$ ").partition("\n")
            return f"_command({line!r}, {shown!r})"
        lines = self.text.replace("\\\n", "").splitlines()
        return "\n".join(f"_command({line!r})" for line in lines if line.startswith("ckpt "))


def blocks_of(page):
    blocks = map(Block._make, BLOCK.findall(page.read_text("utf-8")))
    return [block for block in blocks if block.note != "not run" and block.code]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def cases():
    for page in PAGES:
        if any(not block.needs for block in blocks_of(page)):
            yield pytest.param(page, False, id=name_of(page))
        if any(block.needs for block in blocks_of(page)):
            yield pytest.param(page, True, id=f"{name_of(page)}-heavy", marks=pytest.mark.heavy)


@pytest.mark.parametrize(("page", "heavy"), list(cases()))
def test_examples(page, heavy, tmp_path):
    blocks = [block for block in blocks_of(page) if heavy or not block.needs]
    for module in {module for block in blocks for module in block.needs}:
        if not find_spec(module):
            pytest.skip(f"needs {module}")
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    program = "\n".join([PRELUDE, *(block.code for block in blocks)])
    (tmp_path / "examples.py").write_text(program, "utf-8")
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path in re.findall(r"`((?:ckpt|examples|fixtures|tests)/[\w/.]*)`", prose):
        assert (ROOT / path).exists(), path
    prose = re.sub(r"`[^`]*`", "", prose)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
