"""What OpenSSH's known_hosts files say of one host.

    [@marker] pattern,!pattern,... | hashed name    key type    key in base64    [comment]

paramiko's own reader fails on a line with a marker, takes wildcards literally, and keeps one key
of each type, so it would refuse ordinary files and miss a changed key.

`@cert-authority` lines are not used. The storage option `known_hosts` names another file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from paramiko import HostKeys

USUAL_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")


@dataclass
class KnownKeys:
    """Each key is its type and its base64, and maps to the file and line that list it."""

    trusted: dict[tuple[str, str], str] = field(default_factory=dict)
    revoked: dict[tuple[str, str], str] = field(default_factory=dict)


def keys_of(host: str, files: Iterable[str | os.PathLike[str]]) -> KnownKeys:
    """`host` is as the files spell it: `[name]:port` unless the port is 22."""
    known = KnownKeys()
    for file in files:
        text = Path(file).expanduser().read_text("utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            words = line.split()
            marker = words.pop(0) if words and words[0].startswith(("@", "#")) else None
            if marker in (None, "@revoked") and len(words) >= 3 and _names(words[0], host.lower()):
                keys = known.revoked if marker else known.trusted
                keys[words[1], words[2]] = f"{file}:{number}"
    return known


def _names(patterns: str, host: str) -> bool:
    if patterns.startswith("|1|"):
        is_whole = re.fullmatch(r"\|1(\|[A-Za-z0-9+/]{27}=){2}", patterns)
        return bool(is_whole) and HostKeys.hash_host(host, patterns) == patterns
    matching = [each for each in patterns.lower().split(",") if _matches(each.lstrip("!"), host)]
    return bool(matching) and not any(each.startswith("!") for each in matching)


def _matches(pattern: str, host: str) -> bool:
    """Match by hand, since `fnmatch` would take the brackets in `[name]:port` for a class."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), host))
