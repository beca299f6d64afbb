"""What the conformance suite cannot ask of every backend: links, text, archives, the watcher."""

import errno
import os
import pickle
import stat
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ckpt import errors, fs
from ckpt.fs import private_pages
from ckpt.fs.resolving.resolve import resolve
from ckpt.fs.temp_names import temporary_name
from ckpt.storage.commit.temp_files import Staging, sweep
from ckpt.testing import WatchedFileSystem


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "r[1]").mkdir()
    monkeypatch.chdir(tmp_path / "r[1]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_what_pythons_open_writes(encoding):
    for opener, name in [(open, "theirs"), (fs.open, "ours")]:
        for mode in "wa":
            with opener(name, mode, encoding=encoding, newline="\r\n") as file:
                print("naïve", file=file)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    assert fs.open("ours", encoding=encoding).read() == "naïve\nnaïve\n"


@pytest.mark.parametrize(
    "arguments",
    [{"mode": "r+"}, {"mode": "wb", "encoding": "utf-8"}, {"mode": "w", "encoding": "x"}],
)
def test_a_bad_mode_creates_nothing(arguments):
    with pytest.raises(errors.InvalidArgumentError):
        fs.open("file", **arguments)
    assert os.listdir() == []


def test_other_libraries_take_the_files():
    array = np.arange(100_000).reshape(100, -1)
    with fs.open("memory://arrays.npz", "wb") as file:
        np.savez(file, a=array)
    with fs.open("memory://arrays.npz", "rb") as file:
        np.testing.assert_array_equal(np.load(file)["a"], array)
    with fs.open("raw", "wb") as file:
        assert file.write(array) + file.write(array.T) == 2 * array.nbytes
    assert Path("raw").read_bytes() == array.tobytes() + array.T.tobytes()


def test_a_close_after_a_failed_write_publishes_nothing():
    with WatchedFileSystem(".") as watched:
        watched.fail("write", OSError(28, "full"), skip=1, times=1)
        file = fs.open(f"{watched.url}/file", "wb")
        file.write(bytes(1 << 20))
        with pytest.raises(errors.ResourceExhaustedError):
            file.write(bytes(1 << 20))
        file.close()
    assert os.listdir() == []


def test_a_replaced_file_keeps_its_permissions_and_its_maps():
    Path("file").write_bytes(b"old")
    os.chmod("file", 0o600)
    region = fs.memory_region("file")
    fs.open("file", "w").close()
    assert (stat.S_IMODE(os.stat("file").st_mode), bytes(region)) == (0o600, b"old")


def test_a_file_that_cannot_be_mapped_is_read(monkeypatch):
    def refuse(*arguments, **named):
        raise OSError(errno.ENODEV, "No such device")

    Path("file").write_bytes(b"data")
    monkeypatch.setattr(private_pages, "_PrivatePages", refuse)
    assert fs.memory_region("file") == b"data"


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(errors.FailedPreconditionError, match="pipe"):
        fs.open("pipe", "w")
    assert Path("pipe").is_fifo()


def test_two_local_appenders_are_both_kept():
    with fs.open("log", "a") as first, fs.open("log", "a") as second:
        first.write("1")
        second.write("2")
    assert sorted(Path("log").read_text()) == ["1", "2"]


def test_links_are_not_followed_into():
    for folder in ["kept", "top"]:
        os.mkdir(folder)
    Path("kept/file").touch()
    for name, target in [("out", "../kept"), ("nowhere", "gone"), ("loop", "loop")]:
        os.symlink(target, f"top/{name}")
    assert list(fs.walk("top")) == [("top", ["out"], ["loop", "nowhere"])]
    os.symlink("kept", "alias")
    fs.delete_tree("alias")
    fs.delete_tree("top")
    assert fs.glob("*") + fs.glob("*/*") == ["kept", "kept/file"]


def test_a_move_onto_a_link_to_the_source_loses_nothing():
    Path("file").write_text("data")
    os.symlink("file", "link")
    os.symlink(".", "here")
    fs.copy("file", "here/file")
    fs.rename("file", "here/file")
    with pytest.raises(errors.FailedPreconditionError, match="same file"):
        fs.rename("link", "file")
    assert Path("file").read_text() == "data"


def test_a_failed_recursive_delete_counts_what_is_left():
    os.makedirs("top/sub")
    for name in ["top/a", "top/sub/stuck", "top/z"]:
        Path(name).touch()
    with WatchedFileSystem("top") as watched:
        watched.fail("delete", PermissionError("no"), path="*/stuck")
        with pytest.raises(errors.PermissionDeniedError, match="stuck") as caught:
            fs.delete_tree(watched.url)
    assert (caught.value.left, os.listdir("top")) == ((1, 2), ["sub"])
    assert pickle.loads(pickle.dumps(caught.value)).left == (1, 2)


def test_a_read_past_the_end_keeps_its_bytes_through_a_pickle():
    Path("file").write_bytes(b"12345")
    with fs.random_access("file") as file, pytest.raises(errors.OutOfRangeError) as caught:
        file.read(3, 10)
    assert pickle.loads(pickle.dumps(caught.value)).data == b"45"


def test_the_watcher_counts_and_delays(monkeypatch):
    Path("file").write_bytes(b"12345")
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with WatchedFileSystem("file", latency=0.25) as watched:
        assert fs.random_access(watched.url).read(1, 3) == b"234"
    assert watched.counts == {"open": 1, "stat": 1, "read": 1}
    assert (watched.requests[-1].size, waits) == (3, [0.25] * 3)


def test_a_sweep_takes_only_the_files_of_dead_writers():
    folder = resolve(".")
    staging, writer = Staging(folder), (folder / "file").create()
    staging.new_file().write_bytes(b"live")
    live = set(os.listdir())
    dead = temporary_name()
    for name in [dead, f"{dead}-0", f"{temporary_name()}-3"]:
        Path(name).touch()
    sweep(folder)
    assert set(os.listdir()) == live
    staging.close()
    writer.commit()
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    "content", [b"", b"PK\x05\x06" + bytes(8) + b"\xff" * 8 + bytes(2), b"<html>" * 200]
)
def test_a_bad_archive_is_damage_and_not_absence(kind, content):
    Path("archive").write_bytes(content)
    with pytest.raises(errors.DataLossError, match=f"archive is not a readable {kind}"):
        fs.exists(f"{kind}://member::archive")


def test_a_stored_member_with_a_damaged_header_is_not_misread():
    with zipfile.ZipFile("a.zip", "w") as packed:
        packed.writestr("member", "text")
    data = bytearray(Path("a.zip").read_bytes())
    data[26] -= 1  # the length of its name, which moves the start of its bytes
    Path("a.zip").write_bytes(data)
    with pytest.raises(errors.DataLossError, match="header does not match"):
        fs.open("zip://member::a.zip").read()


def test_an_outage_under_an_archive_is_not_damage():
    with zipfile.ZipFile("a.zip", "w") as packed:
        packed.writestr("member", "text")
    with WatchedFileSystem("a.zip") as watched:
        watched.fail("read")
        with pytest.raises(errors.UnavailableError):
            fs.exists(f"zip://member::{watched.url}")


def test_archives_nest_and_are_read_only():
    with zipfile.ZipFile("a.zip", "w") as packed:
        packed.writestr("run\\member", "text")
    with tarfile.open("a.tar.xz", "w:xz") as packed:
        packed.add("a.zip")
    assert fs.open("zip://run/member::tar://a.zip::a.tar.xz").read() == "text"
    with pytest.raises(errors.UnimplementedError, match="read-only"):
        fs.open("zip://new::a.zip", "w")
