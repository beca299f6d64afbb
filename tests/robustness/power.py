"""What a kill or a power cut could leave on a disk, found by looking after every step.

A kill leaves the folder as it is. After a power cut, any subset of the changes to names since a
directory's last fsync may have happened, and a file may hold only what its last fsync saw.
"""

import itertools
import os
import random
from collections import defaultdict

from ckpt.fs.temp_names import marker_of

_MOST_SUBSETS = 128


class Recording:
    """Give it to `Disk.intercepted`. A state is a frozenset of (name, bytes)."""

    def __init__(self, disk):
        self._root = disk.root
        self._held = {}  # open files keep their inode numbers from being used again
        self._data, self._folders = {}, set()
        self._names = self._scan()
        self._safe_names, self._safe_data = dict(self._names), dict(self._data)
        self._pending = []
        self._random = random.Random(0)
        #: Each state, with the step after which it first appears.
        self.kills, self.cuts = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for descriptor in self._held.values():
            os.close(descriptor)

    def __call__(self, step):
        result = step.run()
        if step.changes:
            self._note_changes()
            if step.name in ("fsync", "fdatasync"):
                self._note_sync(os.fstat(step.args[0]).st_ino)
            self.kills.setdefault(self._state(self._names, self._data), str(step))
            for state in self.cuts_now():
                self.cuts.setdefault(state, str(step))
        return result

    def cuts_now(self):
        """The states after a power cut at this moment, less the temporary files."""
        states = set()
        for chosen in self._subsets(len(self._pending)):
            names = dict(self._safe_names)
            for _, change in itertools.compress(self._pending, chosen):
                names |= change
            names = {name: inode for name, inode in names.items() if not _is_temporary(name)}
            states |= {self._state(names, self._data), self._state(names, self._safe_data)}
        return states

    def _subsets(self, count):
        if 2**count <= _MOST_SUBSETS:
            return itertools.product([False, True], repeat=count)
        return (self._random.choices([False, True], k=count) for _ in range(_MOST_SUBSETS))

    def _scan(self):
        names = {}
        for path in self._root.rglob("*"):
            inode = names[str(path.relative_to(self._root))] = path.stat().st_ino
            if inode not in self._held:
                self._held[inode] = os.open(path, os.O_RDONLY)
            if path.is_dir():
                self._folders.add(inode)
            else:
                self._data[inode] = path.read_bytes()
        return names

    def _note_changes(self):
        before, self._names = self._names, self._scan()
        changes = defaultdict(dict)
        for name in before.keys() | self._names.keys():
            if before.get(name) != self._names.get(name) and not _is_temporary(name):
                changes[os.path.dirname(name)][name] = self._names.get(name)
        self._pending += changes.items()

    def _note_sync(self, inode):
        self._safe_data[inode] = self._data.get(inode, b"")
        folders = self._names | {"": self._root.stat().st_ino}
        for folder, change in self._pending:
            if folders[folder] == inode:
                self._safe_names |= change
        self._pending = [each for each in self._pending if folders[each[0]] != inode]

    def _state(self, names, data):
        def exists(name):
            return not name or (names.get(name) is not None and exists(os.path.dirname(name)))

        files = (name for name in names if exists(name) and names[name] not in self._folders)
        return frozenset((name, data.get(names[name], b"")) for name in files)


def _is_temporary(name):
    return marker_of(os.path.basename(name)) is not None
