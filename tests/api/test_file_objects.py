"""Binary file objects in place of paths."""

import gzip
import io
import os
import pickle
import tarfile
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import fsspec
import numpy as np
import pytest

import ckpt
from tests.support import FIXTURES, assert_same

FORMATS = ["safetensors", "npz", "torch", "hdf5"]
STATE = {"big": np.arange(200_000, dtype="f4").reshape(400, 500), "small": np.int8([1, 2])}


def saved(format="safetensors", state=STATE):
    ckpt.save(buffer := io.BytesIO(), state, format=format)
    return buffer.getvalue()


class Trickle(io.RawIOBase):
    """A stream that cannot seek, moves few bytes at a time, and fails after `limit` of them."""

    def __init__(self, data=b"", limit=1 << 40):
        self.held, self._limit = io.BytesIO(data), limit

    def read(self, size):
        return self.held.read(self._allowed(size))

    def write(self, data):
        return self.held.write(data[: self._allowed(len(data))])

    def _allowed(self, size):
        if self.held.tell() >= self._limit:
            raise ConnectionResetError("reset by peer")
        return min(size, 30_001)


class Counting(io.BytesIO):
    count = 0

    def read(self, size):
        self.count += len(data := super().read(min(size, 30_001)))
        return data


def tarred(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return io.BytesIO(buffer.getvalue())


@contextmanager
def holding(kind, data, folder):
    with ExitStack() as held:
        (path := folder / "held").write_bytes(b"skipped" + data)
        if kind == "stream":
            yield Trickle(data)
        elif kind == "gzip":
            yield gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data, 0)))
        elif kind == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("m", data)
            yield held.enter_context(held.enter_context(zipfile.ZipFile(path)).open("m"))
        elif kind.startswith("tar"):
            archive = held.enter_context(tarfile.open(None, f"r{kind[3]}", tarred({"m": data})))
            yield archive.extractfile(archive.next())
        else:
            make = {
                "bytes": lambda: io.BytesIO(path.read_bytes()),
                "file": lambda: path.open("rb"),
                "fsspec": lambda: fsspec.filesystem("file").open(str(path)),
                "other": lambda: Counting(path.read_bytes()),
            }
            (file := held.enter_context(make[kind]())).seek(len(b"skipped"))
            yield file


@pytest.mark.parametrize(
    "kind", ["bytes", "file", "fsspec", "other", "gzip", "zip", "tar:", "tar|", "stream"]
)
def test_reading(tmp_path, kind):
    for format in FORMATS:
        with holding(kind, saved(format), tmp_path) as file:
            assert_same(ckpt.load(file, mmap=True), STATE)
            assert not file.closed
            if kind not in ("tar|", "stream"):  # it is where it was
                assert ckpt.verify(file).ok


@pytest.mark.parametrize("format", FORMATS)
def test_writing(tmp_path, format):
    ckpt.save(stream := Trickle(), STATE, format=format)
    assert_same(ckpt.load(io.BytesIO(expected := stream.held.getvalue())), STATE)
    (buffer := io.BytesIO()).write(b"before")
    ckpt.save(buffer, STATE, format=format)
    assert buffer.getvalue() == b"before" + saved(format) and not buffer.read()
    for make in tempfile.SpooledTemporaryFile, lambda: (tmp_path / "m").open("a+b"):
        with make() as file:
            file.write(b"before")
            ckpt.save(file, STATE, format=format, durable=False)
            file.write(b"after")
            file.seek(0)
            assert file.read() == b"before" + expected + b"after"


def test_the_name_tells_the_format(tmp_path):
    with gzip.open(tmp_path / "m.npz.gz", "wb", 0) as file:
        ckpt.save(file, STATE)
    with gzip.open(tmp_path / "m.npz.gz") as file:
        assert_same(dict(np.load(file)), STATE)
    with fsspec.open(str(tmp_path / "m.pt"), "wb") as file:
        ckpt.save(file, STATE)
    assert ckpt.inspect(tmp_path / "m.pt").format == "torch"


def test_every_verb_reads_a_stream_once():
    data = saved("npz")
    ckpt.restore(Trickle(data), into := {key: np.zeros_like(a) for key, a in STATE.items()})
    assert_same(into, STATE)
    assert_same(ckpt.load_tree(Trickle(data), like=into), STATE)
    assert ckpt.verify(Trickle(data)).ok and len(ckpt.inspect(Trickle(data)).tensors) == 2
    ckpt.convert(Trickle(data), out := Trickle(), format="torch", like=Trickle(data))
    assert not ckpt.diff(Trickle(data), Trickle(out.held.getvalue())).differences
    ckpt.average([Trickle(data), Trickle(data)], out := Trickle(), format="npz")
    assert_same(ckpt.load(Trickle(out.held.getvalue())), STATE)
    ranks = [Trickle(saved("npz", {"w": np.int8([rank])})) for rank in range(3)]
    assert ckpt.join(ranks, {"w": 0})["w"].tolist() == [0, 1, 2]


def test_through_a_pipe():
    def send():
        with writer:
            ckpt.save(writer, STATE, format="torch")

    reader, writer = map(open, os.pipe(), ["rb", "wb"])
    (sender := threading.Thread(target=send)).start()
    with reader:
        assert_same(ckpt.load(reader), STATE)
    sender.join()


def test_reads_are_lazy_and_threads_take_turns():
    with ckpt.open(file := Counting(saved())) as opened:
        assert_same(opened["small"], STATE["small"])
        assert file.count < 100_000
        with pytest.raises(ckpt.InvalidArgumentError, match="another process"):
            pickle.dumps(opened)
        file.close()
        with pytest.raises(ckpt.FailedPreconditionError, match="keep it open"):
            opened["big"]
    with tarfile.open(fileobj=tarred({"a": saved(), "b": saved("npz")})) as archive:
        both = [ckpt.open(archive.extractfile(name)) for name in "ab"]
        with ThreadPoolExecutor(4) as pool:
            for big in pool.map(lambda opened: opened["big"], both * 8):
                assert_same(big, STATE["big"])


@pytest.mark.parametrize("kind", [io.BytesIO, Counting])
def test_a_whole_object_is_replaced_only_if_that_is_allowed(kind):
    buffer, small = kind(saved("npz")), {"w": np.ones(2)}
    with pytest.raises(ckpt.AlreadyExistsError):
        ckpt.save(buffer, small, format="npz", overwrite=False)
    ckpt.save(buffer, small, format="npz")
    assert buffer.getvalue() == saved("npz", small)


@pytest.mark.parametrize("format", ["npz", "torch"])
def test_the_second_of_two_saves_is_not_taken_for_the_first(format):
    with pytest.raises(ckpt.UnimplementedError, match="<BytesIO> is several zip files"):
        ckpt.load(io.BytesIO(saved(format) * 2))


@pytest.mark.parametrize(
    ("message", "write"),
    [
        ("no name that tells a format.*npz", lambda file: ckpt.save(file, STATE)),
        ("has several", lambda file: ckpt.save(file, STATE, format="bundle")),
        ("shards", lambda file: ckpt.save(file, STATE, format="safetensors", max_shard_size=9)),
        ("background", lambda file: ckpt.save_async(file, STATE, format="npz")),
        ("writes a bundle", ckpt.Writer),
        ("in place", lambda file: ckpt.convert(file, file, format="npz", overwrite=True)),
        ("after its position", lambda file: file.seek(1) and ckpt.save(file, STATE, format="npz")),
        ("binary mode", lambda file: ckpt.save(io.StringIO(), STATE, format="npz")),
        ("binary mode", lambda file: ckpt.load(io.StringIO("x"))),
        ("not writable", lambda file: ckpt.save(gzip.GzipFile(fileobj=file), STATE, format="npz")),
        (r"seek\(0\)", lambda file: file.read() and ckpt.load(file)),
    ],
)
def test_refusals_change_nothing(message, write):
    file = io.BytesIO(data := saved("npz", {"w": np.ones(2)}))
    with pytest.raises(ckpt.InvalidArgumentError, match=message):
        write(file)
    assert file.getvalue() == data


def test_a_closed_object_and_one_file_of_several():
    file = (FIXTURES / "models/external.onnx").open("rb")
    with file, pytest.raises(ckpt.InvalidArgumentError, match="has several; give a path"):
        ckpt.load(file)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"external\.onnx.*is closed"):
        ckpt.load(file)


def test_an_open_file_is_known_as_its_path(tmp_path):
    (path := tmp_path / "m.npz").write_bytes(data := saved("npz"))
    with path.open("r+b") as file, pytest.raises(ckpt.InvalidArgumentError, match="in place"):
        ckpt.convert(path, file, overwrite=True)
    assert path.read_bytes() == data


@pytest.mark.parametrize("format", FORMATS)
def test_a_failure_is_raised_and_leaves_no_whole_file(format):
    with pytest.raises(ckpt.UnavailableError, match="reset by peer"):
        ckpt.save(Trickle(limit=100_000), STATE, format=format)
    with pytest.raises(ckpt.UnavailableError, match="reset by peer"):
        ckpt.load(Trickle(saved(format), limit=100_000))

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    (appended := Counting()).write(b"before")
    for file in appended, (replaced := io.BytesIO(b"before")), (stream := Trickle()):
        with pytest.raises(KeyboardInterrupt):
            ckpt.save(file, STATE, format=format, progress=interrupt)
    assert appended.getvalue() == replaced.getvalue() == b"before"
    assert not ckpt.verify(Trickle(stream.held.getvalue())).ok


def test_a_damaged_gzip_file_is_damage():
    report = ckpt.verify(gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(saved(), 0)[:-9])))
    assert "cannot be unpacked" in report.faults[0].message


@pytest.mark.heavy
def test_the_files_of_s3fs(s3):
    with fsspec.open(f"{s3.url}/m.safetensors", "wb", **s3.options) as file:
        ckpt.save(file, STATE)
    with fsspec.open(f"{s3.url}/m.safetensors", **s3.options) as file:
        assert_same(ckpt.load(file), STATE)
