import re

from tests.support import ROOT


def test_every_package_is_listed_for_the_wheel():
    """An editable install finds one that is not listed, so no other test would miss it."""
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    found = {
        ".".join((name, *file.parent.relative_to(ROOT / folder).parts))
        for folder, name in (("ckpt", "ckpt"), ("cli", "ckpt_cli"))
        for file in (ROOT / folder).rglob("*.py")
    }
    assert set(re.findall(r'"(.+)"', listed[1])) == found
