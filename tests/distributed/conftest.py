from dataclasses import dataclass

import pytest

import ckpt
from ckpt.fs.location import OpenFile
from ckpt.fs.resolving.resolve import resolve


@dataclass
class Place:
    """A prefix in a folder of its own."""

    path: str
    options: dict | None = None

    @property
    def remote(self):
        return self.options is not None

    def begin(self, count, **settings):
        return ckpt.distributed.begin(self.path, count, storage_options=self.options, **settings)

    def save(self, tensors, **settings):
        return ckpt.save(self.path, tensors, storage_options=self.options, **settings)

    def open(self, **settings):
        return ckpt.open(self.path, storage_options=self.options, **settings)

    def load(self):
        return ckpt.load(self.path, storage_options=self.options)

    def names(self):
        folder = resolve(self.path, self.options).parent
        return sorted(folder.children()) if folder.exists() else []


@pytest.fixture(params=["local", pytest.param("minio", marks=pytest.mark.heavy)])
def place(request, tmp_path):
    if request.param == "local":
        return Place(str(tmp_path / "out" / "m"))
    folder = request.getfixturevalue(request.param)
    return Place(f"{folder.url}/m", folder.options)


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, which are started again when they die."""
    distributed = pytest.importorskip(
        "distributed", reason="needs Dask: pip install dask distributed"
    )
    import dask

    # Or the timer from one kill would close the worker for good while it is down from the next.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    # The profiler's sys._current_frames() can deadlock Python 3.11 if garbage is collected in it.
    unprofiled = dask.config.set({"distributed.worker.profile.enabled": False})
    with (
        patient,
        unprofiled,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as running,
    ):
        yield running


@pytest.fixture
def client(cluster):
    with cluster.get_client() as connected:
        yield connected


@pytest.fixture
def data_reads(monkeypatch):
    """The size of each read that this process makes of a shard."""
    sizes, original = [], OpenFile.read_into

    def counting(file, offset, buffer):
        if ".data-" in file.location.name:
            sizes.append(buffer.nbytes)
        return original(file, offset, buffer)

    monkeypatch.setattr(OpenFile, "read_into", counting)
    return sizes


def flip_bit(file, offset):
    with open(file, "r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1]))
