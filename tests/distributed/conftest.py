from dataclasses import dataclass

import pytest

import ckpt
from ckpt.fs.registry import resolve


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
