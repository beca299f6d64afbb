"""Files that h5py wrote, and reading under threads, forks and writers."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import ckpt
from ckpt.formats.finding.locate import open_source
from ckpt.fs.resolving.resolve import resolve
from tests.support import Store, assert_same

CUBE = np.arange(7 * 9 * 11, dtype="float32").reshape(7, 9, 11)
LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "tiles": {"chunks": (2, 4, 3)},
    "gzip": {"chunks": (3, 9, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf", "dtype": ">f4"},
    "checked tiles": {"chunks": (2, 4, 3), "fletcher32": True},
    "checked rows": {"chunks": (1, 4, 11), "fletcher32": True, "dtype": ">f4"},
}


def write_layouts(path, **options):
    with h5py.File(path, "w", **options) as file:
        for name, layout in LAYOUTS.items():
            file.create_dataset(name, data=CUBE, **layout)
    return path


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    with ckpt.open(write_layouts(tmp_path_factory.mktemp("h5") / "m.h5")) as saved:
        yield saved


@given(index=arrays.basic_indices(CUBE.shape, allow_newaxis=True))
def test_any_region_of_any_layout(layouts, index):
    for name in LAYOUTS:
        assert_same(layouts.read(name, index), CUBE[index], name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_chunks_and_strided_outputs(layouts, name):
    parts = [array.ravel() for _, array in layouts.chunks(name, max_bytes=200)]
    assert_same(np.concatenate(parts), CUBE.ravel())
    out = np.zeros(CUBE.shape[::-1], "float32").T
    layouts.read(name, out=out)
    assert_same(out, CUBE)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
@pytest.mark.parametrize("mmap", [False, True])
def test_kinds_of_file(tmp_path, options, mmap):
    path = write_layouts(tmp_path / "m.h5", **options)
    assert_same(ckpt.load(path, mmap=mmap), dict.fromkeys(LAYOUTS, CUBE))


def test_kinds_of_dataset(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["text"], file["texts"], file["fixed"] = "é", ["a", "bc"], np.array([b"a", b"bc"])
        file["scalar"], file["flags"], file["z"] = 1.5, [True, False], np.array([1 + 2j], ">c8")
        file["type"] = np.dtype("int8")
        file.create_dataset("unwritten", (2,), "int8", fillvalue=4)
        part = file.create_dataset("part", (4,), "int8", chunks=(2,), fletcher32=True, fillvalue=9)
        part[:2] = 1
        file[b"caf\xe9"] = np.int8(1)
    words = np.array([b"a", b"bc"], object)
    expected = {
        "text": np.array("é".encode(), object),
        "texts": words,
        "fixed": words,
        "scalar": 1.5,
        "flags": [True, False],
        "z": np.array([1 + 2j], "complex64"),
        "unwritten": np.int8([4, 4]),
        "part": np.int8([1, 1, 9, 9]),
        "caf\udce9": np.int8(1),
    }
    assert_same(ckpt.load(tmp_path / "m.h5"), expected)


def test_checksummed_means_every_value(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("a", data=CUBE, fletcher32=True)
    assert open_source(resolve(tmp_path / "m.h5")).about.checksummed
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file["b"] = 1
    assert not open_source(resolve(tmp_path / "m.h5")).about.checksummed
    ours = ckpt.save(tmp_path / "ours.h5", {"a": CUBE, "b": 1, "c": b"text"})
    assert open_source(resolve(ours)).about.checksummed


def test_links_within_the_file_are_followed_but_not_in_circles(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["g/w"] = [1]
        file["tied"], file["g/up"], file["g/self"] = file["g/w"], file["/"], h5py.SoftLink(".")
        file["alias"], file["g/near"] = h5py.SoftLink("/g"), h5py.SoftLink("w")
        file["ping"], file["pong"] = h5py.SoftLink("pong"), h5py.SoftLink("ping")
    with pytest.raises(ckpt.UnimplementedError, match=r"'ping'.*leads nowhere.*exclude"):
        ckpt.load(tmp_path / "m.h5")
    assert not ckpt.verify(tmp_path / "m.h5").ok
    loaded = ckpt.load(tmp_path / "m.h5", exclude="p?ng")
    assert_same(loaded, dict.fromkeys(["g/w", "g/near", "alias/w", "alias/near", "tied"], (1,)))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.timeout(20, method="thread")
def test_no_other_file_is_opened(tmp_path):
    other = str(tmp_path / "other")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["own"] = [1]
        file["link"] = h5py.ExternalLink(other, "/")
        file["through"] = h5py.SoftLink("/link/x")
        file.create_dataset("stored", (4,), "uint8", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout((4,), "uint8", maxshape=(None,))
        remote = h5py.VirtualSource(other, "x", (4,), maxshape=(None,))
        layout[: h5py.h5s.UNLIMITED] = remote[: h5py.h5s.UNLIMITED]
        file.create_virtual_dataset("virtual", layout)
    os.mkfifo(other)  # opening it would never return
    saved = ckpt.open(tmp_path / "m.h5")
    assert_same(saved["own"], np.array([1]))
    for key in "link", "through", "stored", "virtual":
        with pytest.raises(ckpt.UnimplementedError, match=f"'{key}'.*never follows"):
            saved[key]


def test_what_is_no_tensor_is_named(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"], file["table"] = [1], np.zeros(2, [("a", "int8"), ("b", "float32")])
        file["null"] = h5py.Empty("float32")
        file.create_dataset("zstd", (4,), "int8", compression=32015, allow_unknown_filter=True)
    saved, report = ckpt.open(tmp_path / "m.h5"), ckpt.verify(tmp_path / "m.h5")
    assert report.ok and {fault.key for fault in report.unchecked} == {"null", "table", "zstd"}
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)'null'.*'table'.*skip-unsupported"):
        ckpt.convert(saved, tmp_path / "out.h5")
    assert list(ckpt.load(ckpt.convert(saved, tmp_path / "out.h5", skip_unsupported=True))) == ["w"]
    with pytest.raises(ckpt.UnimplementedError, match="hdf5plugin"):
        saved["zstd"]
    with pytest.raises(ckpt.UnimplementedError, match="hdf5plugin"):
        list(saved.chunks("zstd"))
    assert saved.info("zstd").unreadable
    assert_same(ckpt.load(saved, exclude=["null", "table", "zstd"]), {"w": [1]})


@pytest.mark.parametrize(("names", "depth"), [("ab", 60), ("a", 150)])
def test_endless_paths_are_refused(tmp_path, names, depth):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        group = file
        for _ in range(depth):
            inner = file.create_group(None)
            group.update(dict.fromkeys(names, inner))
            group = inner
        group["w"] = [1]
    with pytest.raises(ckpt.ResourceExhaustedError, match="limit"):
        ckpt.open(tmp_path / "m.h5")


def test_a_short_file_says_how_short(tmp_path):
    path = write_layouts(tmp_path / "m.h5")
    data = path.read_bytes()
    path.write_bytes(data[:5000])
    with pytest.raises(ckpt.DataLossError, match=f"m.h5 is cut short: it has 5000 of {len(data)}"):
        ckpt.open(path)


def test_a_damaged_compressed_chunk_names_its_tensor(tmp_path):
    path = write_layouts(tmp_path / "m.h5")
    with h5py.File(path) as file:
        offset = file["gzip"].id.get_chunk_info(0).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 20] ^= 1
    path.write_bytes(data)
    with pytest.raises(ckpt.DataLossError, match=r"m\.h5: HDF5 cannot read 'gzip'"):
        ckpt.load(path)


@pytest.mark.timeout(20, method="thread")
def test_a_damaged_heap_of_strings_does_not_hang_hdf5(tmp_path):
    path = tmp_path / "m.h5"
    with h5py.File(path, "w") as file:
        file["words"] = ["a", "bc"]
    data = bytearray(path.read_bytes())
    data[data.index(b"GCOL") + 25] ^= 2  # the first string now ends among zeros
    path.write_bytes(data)
    with pytest.raises(ckpt.DataLossError, match="heap of strings is damaged"):
        ckpt.load(path)


def on_a_store(file):
    store = Store()
    store.put("bucket/m.h5", Path(file).read_bytes())
    return store, f"{store.url}/m.h5"


def test_a_remote_file_costs_few_requests(tmp_path):
    tensors = {f"layer{at}/w": np.full(10_000, at, "float32") for at in range(300)}
    file, actions = ckpt.save(tmp_path / "m.h5", tensors), []
    store, url = on_a_store(file)
    ckpt.open(url).close()
    assert store.bytes_read < 0.05 * os.path.getsize(file)
    store.bytes_read, store.before = 0, lambda action, path: actions.append(action)
    assert_same(ckpt.load(url), tensors)
    assert 0 < actions.count("get") < 8 and store.bytes_read < 1.05 * os.path.getsize(file)


@pytest.mark.parametrize("key", ["contiguous", "gzip", "checked rows"])
def test_a_replaced_remote_file_is_never_read(tmp_path, key):
    store, url = on_a_store(file := write_layouts(tmp_path / "m.h5"))
    checkpoint = ckpt.open(url, verify=False)
    store.put("bucket/m.h5", bytes(os.path.getsize(file)))
    with pytest.raises(ckpt.AbortedError, match="replaced"):
        checkpoint[key]


def test_a_failing_store_is_not_called_damage(tmp_path):
    """Whichever read of those that open the file is the first to fail."""
    store, url = on_a_store(write_layouts(tmp_path / "m.h5"))
    actions = []
    store.before = lambda action, path: actions.append(action)
    ckpt.open(url).close()
    reads = actions.count("get")
    assert reads

    def fail(allowed, action, path):
        actions.append(action)
        if actions.count("get") > allowed:
            raise ConnectionResetError("reset")

    for allowed in range(reads):
        actions.clear()
        store.before = partial(fail, allowed)
        with pytest.raises(ckpt.UnavailableError, match="reset"):
            ckpt.open(url)


def test_a_local_file_keeps_its_values_unless_changed_in_place(tmp_path):
    path = tmp_path / "m.h5"
    with ckpt.open(ckpt.save(path, {"w": CUBE})) as saved:
        ckpt.save(path, {"w": -CUBE})
        assert_same(saved["w"], CUBE)
    with ckpt.open(path) as saved:
        write_layouts(path)
        with pytest.raises(ckpt.AbortedError):
            saved["w"]


def test_a_closed_file_says_so(tmp_path):
    with ckpt.open(write_layouts(tmp_path / "m.h5")) as saved:
        array = saved["contiguous"]
    assert_same(array, CUBE)
    with pytest.raises(ckpt.FailedPreconditionError, match="was closed"):
        saved["gzip"]


def test_threads_share_a_reader(layouts):
    with ThreadPoolExecutor(8) as pool:
        for array in pool.map(layouts.__getitem__, [*LAYOUTS] * 20):
            assert_same(array, CUBE)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_reads(layouts):
    stop = threading.Event()

    def read():
        while not stop.wait(0.0001):
            layouts["gzip"]

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        reading = pool.submit(read)
        try:
            for _ in range(10):
                if not (child := os.fork()):
                    try:
                        signal.signal(signal.SIGALRM, signal.SIG_DFL)
                        signal.alarm(10)
                        os._exit(0 if all((layouts[key] == CUBE).all() for key in LAYOUTS) else 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        reading.result()


@pytest.mark.heavy
def test_on_s3(s3):
    tensors = {"big": np.arange(3e6), "cube": CUBE, "step": np.array(1)}
    url = ckpt.save(f"{s3.url}/m.h5", tensors, storage_options=s3.options)
    assert_same(ckpt.load(url, storage_options=s3.options), tensors)
    with ckpt.open(url, storage_options=s3.options) as saved:
        ckpt.save(url, {"big": -tensors["big"]}, storage_options=s3.options)
        with pytest.raises(ckpt.AbortedError):
            saved["big"]


def test_damage_to_a_large_groups_links_is_an_error(tmp_path):
    """HDF5 itself crashes on this file if it is asked for the links in order."""
    file = tmp_path / "m.h5"
    ckpt.save(file, {f"k{number}": np.ones(2, "f4") for number in range(70)})
    data = bytearray(file.read_bytes())
    data[data.rfind(b"FHDB") + 30] ^= 16
    file.write_bytes(data)
    with pytest.raises(ckpt.DataLossError, match=r"m\.h5"):
        ckpt.load(file)
