"""The zip of `torch.package`. All its members lie in one folder:

.data/KEY.storage           the bytes of each storage, which all the pickles share
.data/ts_code/ID/           a TorchScript module's data.pkl and constants.pkl
.data/extern_modules        tells it from other zips
PACKAGE/NAME                a pickle, source code, or any other resource
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ckpt.core.limits import MAX_NESTING
from ckpt.formats.torch.archive import Archive, constants_in
from ckpt.formats.torch.storages import Storages
from ckpt.formats.torch.unpickle import Record, Unsupported, unpickle
from ckpt.storage.ranges import Read

_FOLDER, _ENDING = ".data/", ".storage"
#: Only its first bytes say what a resource is. The exporter allows two protocols.
_PICKLE, _ZIP = re.compile(rb"\x80[\x03\x04]"), re.compile(rb"PK\x03\x04")
_SCRIPT = "unpackage_script_module"


class Package(Archive):
    def _object(self, read: Read) -> Any:
        """One object's keys are its own. Those of several begin with their paths."""
        self._named, self._size, self._scripts = Storages(), 0, dict[str, Any]()
        roots, saved = {}, {}
        for name in (name for name in self._members if not name.startswith(_FOLDER)):
            start = self._start(name, 4, read)
            if _PICKLE.match(start):
                roots[name] = self._records(name, read)
            elif _ZIP.match(start) and name.endswith((".pt", ".pth", ".bin")):
                saved[name] = self._inner(name, read)
        root = next(iter(roots.values())) if len(roots) == 1 and not saved else roots
        value = self._plain(root, self._size, self._named, _FOLDER)
        return value | saved if saved else value

    def _is_storage(self, name: str) -> bool:
        return name.endswith(_ENDING)

    def _records(self, name: str, read: Read, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise Unsupported(f"it is nested over the limit of {MAX_NESTING} deep")
        data = self._content(name, read)
        self._size += len(data)
        return unpickle(data, 0, partial(self._persistent, read, depth))[0]

    def _persistent(self, read: Read, depth: int, name: Any) -> Any:
        if name[0] != "reduce_package":
            key = f"{name[2]}".removesuffix(_ENDING) if type(name[2]) in (int, str) else None
            return self._named.named((*name[:2], key and key + _ENDING, *name[3:]))
        maker, args = name[-2:]
        if not maker.name.endswith(_SCRIPT):
            return Record(maker, args)
        if (folder := _FOLDER + "ts_code/" + args[0]) not in self._scripts:
            module = self._records(f"{folder}/data.pkl", read, depth + 1)
            constants = constants_in(self._records(f"{folder}/constants.pkl", read, depth + 1))
            if constants and type(module.state) is dict:
                module.state |= constants
            self._scripts[folder] = module
        return self._scripts[folder]
