"""From the names in a loaded model, which an adapter uses, to the keys that its base stores."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.names.spellings import PLAIN, RENAMED, spelled
from ckpt.errors import InvalidArgumentError


class StoredNames:
    def __init__(self, base: Source) -> None:
        self._base = base
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._unprefixed: dict[str, list[str]] = defaultdict(list)
        self._meanings: dict[str, str] = {}
        for key in base.infos():
            self._whole[spelling := _spelling(key)].append(key)
            self._unprefixed[_unprefixed(spelling)].append(key)

    def key_of(self, name: str) -> str:
        """The stored key, or else the name. Either may have a prefix, such as `transformer.`."""
        spelling = _spelling(name)
        keys = [name] if name in self._base.infos() else self._whole.get(spelling)
        keys = keys or self._whole.get(_unprefixed(spelling), []) + self._unprefixed[spelling]
        key = keys[0] if keys else name
        other = self._meanings.setdefault(key, name)
        if len(keys) > 1 or other != name:
            raise InvalidArgumentError(
                f"{self._base.name}: the adapter's {some(sorted({name, other}))} may mean "
                f"{some(keys)}; rename the base's tensors to the adapter's names first"
            )
        return key


def _spelling(name: str) -> str:
    return spelled(name, [*PLAIN, *RENAMED])[1:]


def _unprefixed(name: str) -> str:
    """A word before a layer's number, or before the tensor's own name, is no prefix."""
    return re.sub(r"^\w+\.(?=\D\w*\.)", "", name)
