"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import FIXTURES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n+)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return [block for block in BLOCK.findall(page.read_text("utf-8")) if block[0] != "not run"]


def needs(note):
    return re.findall(r"\w+", note.removeprefix("needs:")) if note.startswith("needs:") else []


def cases():
    for page in PAGES:
        if any(not needs(note) for note, _ in examples(page)):
            yield pytest.param(page, False, id=page.name)
        if any(needs(note) for note, _ in examples(page)):
            yield pytest.param(page, True, id=f"{page.name}-heavy", marks=pytest.mark.heavy)


@pytest.mark.parametrize(("page", "heavy"), list(cases()))
def test_python_examples(page, heavy, tmp_path):
    blocks = [(note, code) for note, code in examples(page) if heavy or not needs(note)]
    for module in {module for note, _ in blocks for module in needs(note)}:
        pytest.importorskip(module)
    shutil.copytree(FIXTURES / "tf", tmp_path / "fixtures/tf")
    (tmp_path / "examples.py").write_text("\n".join(code for _, code in blocks), "utf-8")
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)


def test_the_readme_shows_real_output():
    text = (ROOT / "README.md").read_text("utf-8")
    command, shown = re.search(r"```console\n\$ ckpt (.*?)\n(.*?)```", text, re.DOTALL).groups()
    arguments = [sys.executable, "-m", "ckpt_cli", *shlex.split(command)]
    printed = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed.replace(str(ROOT), "/src/ckpt") == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
