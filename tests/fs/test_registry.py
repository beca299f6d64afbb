import itertools
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

import ckpt
from ckpt import errors, fs
from ckpt.fs.backends.memory import MemoryFileSystem
from ckpt.fs.resolving.resolve import inside_archive, resolve


@pytest.fixture
def register():
    """Like `fs.register`, for the length of one test."""
    schemes = set()

    def register(scheme, factory, **options):
        fs.register(scheme, factory, **options)
        schemes.add(scheme)

    yield register
    for scheme in schemes:
        fs.unregister(scheme)


@pytest.mark.parametrize("name", ["r[1]/c-3", "a b", "a#b", "a?b", "5%20", "a::b", "zip::b", "é"])
def test_local_names_are_literal(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"x")
    spellings = [name, name + "/", Path(name), os.fsencode(name), file.as_uri(), f"file://{file}"]
    assert {resolve(spelling).path for spelling in spellings} == {str(file)}


def test_home_and_dots_lead_where_the_shell_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/deep")
    assert resolve("~/a/./b").path == f"{tmp_path}/a/b"
    assert resolve("~/link/../c").path == f"{tmp_path}/real/c"
    assert resolve(f"FILE://localhost{tmp_path}").path == str(tmp_path)


@pytest.mark.parametrize("path", ["", "a\0b", Path("s3://bucket/key"), "zip://inner", None, 3])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(errors.InvalidArgumentError):
        resolve(path)


def test_an_unknown_scheme_lists_the_known():
    with pytest.raises(errors.UnimplementedError, match=r"s4://.*memory.*s3"):
        resolve("s4://bucket/key")


@pytest.mark.parametrize(("scheme", "library"), [("s3", "s3fs"), ("az", "adlfs")])
def test_a_missing_library_is_named(scheme, library):
    code = f"import sys, ckpt.fs; sys.modules['{library}'] = None; ckpt.fs.stat('{scheme}://b/k')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.strip().endswith(f"pip install {library}")


@pytest.mark.heavy
def test_an_outdated_library_is_named(monkeypatch):
    core = pytest.importorskip("s3fs.core", reason="needs pip install s3fs")
    monkeypatch.setattr(core.S3FileSystem, "async_impl", False)  # as in s3fs 0.4.2
    monkeypatch.delitem(sys.modules, "ckpt.fs.backends.object_stores.s3", raising=False)
    with pytest.raises(errors.UnimplementedError, match="pip install --upgrade s3fs"):
        resolve("s3://bucket/key", {"endpoint_url": "http://127.0.0.1:9", "anon": True})


@pytest.mark.heavy
def test_spellings_share_a_filesystem_and_make_no_request(watched_s3):
    options = watched_s3.options
    place = resolve("s3://bkt/a/b", options)
    for url in ["S3://bkt/a/b/", "s3a://bkt//a/./c/../b"]:
        assert resolve(url, dict(options)) == place
    assert place.same_store(resolve("s3://other", {"s3": options}))
    assert not place.same_store(resolve("s3://bkt/a/b", {**options, "key": "another"}))
    assert (place / "../c").url == "s3://bkt/a/c"
    inside_archive(place, "zip")
    assert watched_s3.proxy.requests == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("abfs://box@account.dfs.core.windows.net/a/b", "a/b"),
        ("abfss://box@account.dfs.core.windows.net", ""),
        ("sftp://me@127.0.0.1:9/a/b?c#d", "/a/b?c#d"),
        ("sftp://127.0.0.1:9", "/"),
        ("http://127.0.0.1:9/a%2Fb/c?x=1", "a%2Fb/c"),
        ("gs://bucket/a#1", "bucket/a#1"),
        ("s3://bucket/a::b", "bucket/a::b"),
        ("simplecache::s3://bucket/a", "bucket/a"),
    ],
)
def test_a_location_survives_its_url_and_a_pickle(url, path):
    for library in ["adlfs", "gcsfs", "s3fs", "paramiko"]:
        pytest.importorskip(library)
    place = resolve(url)
    assert place.path == path
    for near in [place, place / "x", (place / "x").with_ending(".index")]:
        assert resolve(near.url) == near == pickle.loads(pickle.dumps(near))


@pytest.mark.heavy
def test_a_pickled_location_works_in_another_process(s3):
    place = resolve(s3.url, s3.options) / "file"
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).write_bytes(b'there')"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(place), check=True)
    assert place.read_bytes() == b"there"


def test_a_scheme_is_taken_once(register):
    first, second = MemoryFileSystem(), MemoryFileSystem()
    register("Mine", lambda url: first)
    fs.open("mine://file", "w").close()
    for scheme in ["mine", "file", "s3"]:
        with pytest.raises(errors.AlreadyExistsError, match="replace=True"):
            fs.register(scheme, second)
    assert "mine" in fs.schemes()
    assert fs.exists("MINE://file")
    register("Mine", second, replace=True)
    assert not fs.exists("mine://file")


@pytest.mark.parametrize(("scheme", "factory"), [("a/b", dict), ("", dict), ("mine", 3)])
def test_a_bad_registration_is_refused(scheme, factory):
    with pytest.raises(errors.InvalidArgumentError):
        fs.register(scheme, factory)


def test_a_factory_runs_once_for_each_host_and_options(register):
    calls = []
    register("mine", lambda url, **options: calls.append((url, options)) or MemoryFileSystem())
    for url, options in [("a/1", {}), ("a/2", {}), ("b/1", {}), ("a/3", {"n": [1]})] * 2:
        resolve(f"mine://{url}", options)
    assert calls == [("mine://a/1", {}), ("mine://b/1", {}), ("mine://a/3", {"n": [1]})]


@pytest.mark.parametrize("backend", [MemoryFileSystem(), fsspec.filesystem("memory")])
def test_one_backend_for_all_hosts_is_one_store(register, backend):
    register("mine", lambda url: backend)
    assert resolve("mine://a/1").same_store(resolve("mine://b/2"))


def test_messages_show_the_whole_url_but_for_credentials():
    assert str(resolve("zip://a::memory://me@2/b.zip")) == "zip://a::memory://me@2/b.zip"
    assert str(resolve("zip://a::memory://me:word@host/b.zip")) == "zip://a::memory://host/b.zip"


def test_a_plugin_may_take_its_store_from_the_path(register):
    class Packed(MemoryFileSystem):
        def path_of(self, url):
            return url.partition(".db")[2].lstrip("/")

    register("packed", lambda url: Packed())
    fs.open("packed:///data/one.db/file", "w").close()
    assert fs.children("packed:///data/one.db") == ["file"]
    assert fs.children("packed:///data/two.db") == []


def test_a_bad_plugin_is_never_a_missing_file(register):
    class Future(MemoryFileSystem):
        api_version = fs.API_VERSION + 1

    class Faulty(MemoryFileSystem):
        def stat(self, path):
            return {}[path]

    for factory, message in [
        (lambda url: Future(), "version"),
        (lambda url: 3, "not a ckpt.fs.FileSystem"),
        (lambda url: open("no-such-key-file"), "no-such-key-file"),  # noqa: SIM115
        (lambda url: Faulty(), "KeyError"),
    ]:
        register("mine", factory, replace=True)
        with pytest.raises(errors.Error, match=message) as caught:
            fs.exists("mine://file")
        assert not isinstance(caught.value, errors.NotFoundError)


@pytest.mark.parametrize("bug", [KeyError("size"), AttributeError("size"), ZeroDivisionError()])
def test_a_bug_in_a_plugin_is_not_an_outage(register, bug):
    class Faulty(MemoryFileSystem):
        def stat(self, path):
            raise bug

    register("mine", Faulty())
    with pytest.raises(errors.Error, match=f"mine://file: {type(bug).__name__}.*a bug") as caught:
        fs.exists("mine://file")
    assert (type(caught.value), caught.value.__cause__) == (errors.Error, bug)


def test_options_are_set_together_or_not_at_all(register):
    class Tunable(MemoryFileSystem):
        option_help = {"depth": "How deep", "hosts": "Where"}  # noqa: RUF012
        depth, hosts = 1, ("a",)

    register("mine", Tunable())
    fs.set_options("mine://", depth=2, hosts=("b",))
    for bad in [{"hosts": ()}, {"hosts": "b"}, {"width": 1}]:
        with pytest.raises((errors.InvalidArgumentError, errors.NotFoundError)):
            fs.set_options("mine://", depth=3, **bad)
    assert fs.options("mine://")["depth"] == fs.Option(2, "How deep")


def test_a_users_fsspec_instance_serves_by_option_or_by_scheme(register, tmp_path):
    instance = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))
    with fs.open("a/one", "w", storage_options={"fs": instance}) as file:
        file.write("1")
    register("mine", instance)
    fs.rename("mine://a/one", "mine://b/two")
    assert (tmp_path / "b/two").read_text() == "1"
    fs.delete_tree("mine://a")
    assert os.listdir(tmp_path) == ["b"]


@pytest.mark.heavy
def test_fsspecs_configuration_applies(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    fs.open(f"{s3.url}/file", "w").close()
    assert fs.children(s3.url, storage_options=s3.options) == ["file"]


@pytest.mark.heavy
def test_a_chained_cache_shows_its_own_writes(s3, tmp_path):
    options = {"s3": s3.options, "simplecache": {"cache_storage": str(tmp_path)}}
    place = resolve(f"simplecache::{s3.url}/file", options)
    for data in [b"old", b"newer"]:
        place.write_bytes(data)
        assert place.read_bytes() == data
    assert fs.children(s3.url, storage_options=s3.options) == ["file"]


class Plain:
    """The three reading methods, and no base class."""

    def __init__(self, url=None):
        self.files, self.lock, self.copy = {"run/note": (b"text", 1)}, threading.Lock(), "no method"

    def stat(self, path):
        if path in self.files:
            return fs.Stat(size=len(self.files[path][0]), mtime_ns=self.files[path][1])
        if path and not self.children(path):
            raise FileNotFoundError(path)
        return fs.Stat(is_dir=True)

    def children(self, path):
        start = path and path + "/"
        return {name[len(start) :].split("/")[0] for name in self.files if name.startswith(start)}

    def read_into(self, path, offset, buffer):
        self.stat(path)
        data = self.files[path][0][offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)


class PlainWritable(Plain):
    clock = itertools.count(2)

    def create(self, path):
        data = bytearray()

        def commit():
            self.files[path] = bytes(data), next(self.clock)

        return SimpleNamespace(write=data.extend, commit=commit, abort=data.clear)

    def delete(self, path):
        self.stat(path)
        del self.files[path]


@pytest.mark.parametrize("factory", [Plain, Plain()], ids=["class", "instance"])
def test_three_methods_read_without_a_base_class(register, factory):
    register("mine", factory)
    with fs.open("mine://run/note") as file:
        assert file.read() == "text"
    with pytest.raises(errors.UnimplementedError, match="read-only"):
        fs.delete("mine://run/note")


def test_five_methods_write_without_a_base_class(register):
    register("mine", PlainWritable())
    fs.copy("mine://run/note", "mine://other/note")
    assert resolve("mine://run").same_store(resolve("mine://other"))
    for value in (1, 2):
        ckpt.save("mine://other/m", {"w": value})
    assert ckpt.load("mine://other/m")["w"] == 2


def test_the_time_stands_in_for_a_version(register):
    register("mine", PlainWritable)
    with ckpt.open(ckpt.save("mine://run/m.safetensors", {"w": 1})) as old:
        ckpt.save("mine://run/m.safetensors", {"w": 2})
        with pytest.raises(errors.AbortedError):
            old["w"]


def test_a_plugin_may_call_its_own_mutex_lock(register):
    register("mine", type("Locked", (PlainWritable, fs.FileSystem), {}))
    with pytest.raises(errors.UnimplementedError, match="no locks"):
        resolve("mine://run").lock()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_pipe_does_not_pass_for_an_empty_file():
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"):
        for use in (fs.open, ckpt.open):
            with pytest.raises(errors.FailedPreconditionError, match="is a pipe"):
                use(f"/dev/fd/{reading}")
