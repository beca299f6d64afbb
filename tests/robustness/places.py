"""Folders whose files can be listed and replaced without ckpt, and whose steps can be intercepted.

`with place.intercepted(around)` turns each step into `around(step)`, which may call `step.run()`.
"""

import builtins
import fcntl
import hashlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import ckpt.fs
from ckpt.fs.backends.http_ranges import Fetched, VersionedReader
from ckpt.fs.backends.local import locks, system
from ckpt.fs.contract import Capabilities, Stat
from tests.servers import proxied
from tests.support import DictStore

DAY = 24 * 3600

_BY_PATH = ["open", "stat", "listdir", "mkdir", "rmdir", "replace", "rename", "link", "unlink"]
_BY_DESCRIPTOR = ["fsync", "fdatasync", "preadv"]
_LOOKS = {"open", "stat", "listdir", "preadv", "flock", "wait", "head", "list", "get"}


@dataclass
class Step:
    name: str
    args: tuple
    call: Callable

    def __str__(self):
        paths = [os.path.basename(arg) for arg in self.args if isinstance(arg, str)]
        return " ".join([self.name, *paths])

    @property
    def changes(self):
        return self.name not in _LOOKS

    def run(self):
        return self.call(*self.args)


class Place:
    options = None
    _around = None
    _inside = threading.local()

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    @contextmanager
    def intercepted(self, around):
        self._around = around
        try:
            yield
        finally:
            self._around = None

    def step(self, name, call, *args):
        """What `around` itself does is not intercepted."""
        if self._around is None or getattr(self._inside, "around", False):
            return call(*args)
        self._inside.around = True
        try:
            return self._around(Step(name, args, call))
        finally:
            self._inside.around = False

    @contextmanager
    def late_enough_to_sweep(self):
        """Where there are no locks, only a day's age shows that a writer is dead."""
        tomorrow = SimpleNamespace(time=lambda: time.time() + DAY + 60)
        with mock.patch("ckpt.storage.commit.temp_files.time", tomorrow):
            yield


class Disk(Place):
    kind = "disk"

    def __init__(self, root):
        self.root, self.url = root, str(root)
        root.mkdir(exist_ok=True)

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in found}

    def plant(self, files, age=0):
        assert not age
        shutil.rmtree(self.root)
        self.root.mkdir()
        for name, data in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)

    def late_enough_to_sweep(self):
        return ExitStack()

    @contextmanager
    def intercepted(self, around):
        place, real_open, real_flock = self, builtins.open, fcntl.flock

        class Written(io.FileIO):
            def write(self, data):
                return place.step("write", super().write, data)

            def truncate(self, size):
                return place.step("truncate", super().truncate, size)

        def is_ours(path):
            return isinstance(path, int) or str(path).startswith(self.url)

        def system_call(name, real, *args, **options):
            call = partial(real, **options)
            return self.step(name, call, *args) if args and is_ours(args[0]) else call(*args)

        def open_file(path, mode="r", *args, **options):
            if isinstance(path, int) or not is_ours(path) or "b" not in mode:
                return real_open(path, mode, *args, **options)
            if mode == "rb":
                return self.step("open", lambda path: real_open(path, mode, *args, **options), path)
            return self.step("create", lambda path: Written(path, mode), path)

        def flock(descriptor, how):
            if how == fcntl.LOCK_UN:
                return real_flock(descriptor, how)
            return self.step("flock", real_flock, descriptor, how)

        calls = {
            name: partial(system_call, name, getattr(os, name))
            for name in _BY_PATH + _BY_DESCRIPTOR
            if hasattr(os, name)
        }
        with (
            mock.patch.multiple(os, **calls),
            mock.patch.object(builtins, "open", open_file),
            mock.patch.object(fcntl, "flock", flock),
            mock.patch.object(locks, "sleep", partial(self.step, "wait", time.sleep)),
            mock.patch.object(system, "reserve", partial(self.step, "fallocate", system.reserve)),
            super().intercepted(around),
        ):
            yield


class Model(Place):
    """An object store in this process, for more schedules than a server has time for."""

    kind, url = "object store model", "model://bucket/run"

    def __init__(self):
        self.objects = {}
        self.options = {"place": self}

    def files(self):
        return {key.removeprefix("bucket/run/"): data for key, (data, _) in self.objects.items()}

    def plant(self, files, age=0):
        then = time.time_ns() - age * 10**9
        self.objects.clear()
        self.objects.update({f"bucket/run/{name}": (data, then) for name, data in files.items()})


class _ModelFileSystem(DictStore):
    """As on S3, a version is a hash of the contents, and deleting nothing is no error."""

    capabilities = Capabilities(
        conditional_writes=True, thread_safe=True, concurrency=1, server_side_copy=True
    )

    def __init__(self, url, place):
        super().__init__(place.objects)
        self.request, self.clock = place.step, time.time_ns

    def stat(self, path):
        try:
            return super().stat(path)
        except FileNotFoundError:
            return Stat(is_dir=bool(self.children(path)))

    def read_into(self, path, offset, buffer):
        return self.open_reader(path).read_into(offset, buffer)

    def open_reader(self, path):
        return VersionedReader(
            partial(self.request, "head", self._stat, path),
            partial(self.request, "get", self._get, path),
        )

    def copy(self, source, target):
        self.request(
            "copy", lambda source, target: self.put(target, self._file(source)[0]), source, target
        )

    def _stat(self, path):
        data, modified = self._file(path)
        return Stat(len(data), False, modified, hashlib.sha1(data).hexdigest())

    def _list(self, path):
        if not (names := super()._list(path)):
            raise FileNotFoundError(path)
        return names

    def _get(self, path, offset, buffer):
        stat = self._stat(path)
        return Fetched(super()._get(path, offset, buffer), stat.version, stat.size)

    def _delete(self, path):
        self.files.pop(path, None)


ckpt.fs.register("model", _ModelFileSystem)


class Bucket(Place):
    """A folder on the server of an object store, seen through fsspec's own client."""

    def __init__(self, folder):
        import fsspec

        self.folder, self.url, self.options = folder, folder.url, folder.options
        self.kind, _, top = folder.url.partition("://")
        self._client = fsspec.filesystem(self.kind, **folder.options, use_listings_cache=False)
        self._top = top + "/"

    def files(self):
        keys = self._client.find(self._top)
        found = self._client.cat(keys, on_error="omit") if keys else {}
        return {key.removeprefix(self._top): data for key, data in found.items()}

    def plant(self, files):
        present = self.files()
        for name in present.keys() - files.keys():
            self._client.rm_file(self._top + name)
        for name, data in files.items() - present.items():
            self._client.pipe_file(self._top + name, data)

    @contextmanager
    def before_each_change(self, look):
        """Call `look(name)` before each request that may change a file."""

        def watch(request):
            if request.method not in ("GET", "HEAD"):
                look(request.path)

        with (
            proxied(self.folder) as folder,
            mock.patch.object(self, "options", folder.options),
            mock.patch("ckpt.fs.backends.object_stores.base.ObjectStore.concurrency", 1),
        ):
            folder.proxy.fail(500, watch)
            yield


class Sftp(Place):
    """A folder that an SFTP server serves from this machine's disk."""

    kind = "sftp"

    def __init__(self, folder):
        self.url, self.options = folder.url, folder.options
        disk = Disk(folder.local)
        self.files, self.plant = disk.files, disk.plant

    @contextmanager
    def before_each_change(self, look):
        from paramiko import Channel

        real_send = Channel.send

        def send(channel, packet):
            look(f"a packet of type {packet[4]}")
            return real_send(channel, packet)

        with mock.patch.object(Channel, "send", send):
            yield
