"""Every backend under test, by name."""

import itertools
import shutil
import tarfile
import zipfile

import pytest

from ckpt import fs
from tests.servers import SERVERS, Folder

WRITABLE = [
    "local",
    "memory",
    "fsspec_memory",
    "fsspec_local",
    "s3",
    "minio",
    "gcs",
    "azure",
    "sftp",
    "hdfs",
    "webhdfs",
]
READ_ONLY = ["http", "http_without_ranges", "zip", "zip_deflated", "tar", "tar_gz", "zip_on_s3"]
OBJECT_STORES = ["s3", "minio", "gcs", "azure"]

_numbers = itertools.count()


def each(names):
    """Parameters for these backends, marked where they need a server."""
    heavy = [*SERVERS, "zip_on_s3"]
    return [pytest.param(name, marks=[pytest.mark.heavy] * (name in heavy)) for name in names]


def empty_folder(name, request):
    if name in SERVERS:
        return request.getfixturevalue(name)
    if name == "memory":
        return Folder(f"memory://folder{next(_numbers)}", {})
    local = request.getfixturevalue("tmp_path") / "top"
    local.mkdir()
    if name == "local":
        return Folder(str(local), {}, local)
    import fsspec

    if name == "fsspec_local":
        return Folder(f"local://{local}", {}, local)
    return Folder(f"any://folder{next(_numbers)}", {"fs": fsspec.filesystem("memory")})


def published(name, source, request):
    """The local folder `source`, as a read-only backend shows it."""
    if name.startswith("http"):
        folder = request.getfixturevalue(name)
        shutil.copytree(source, folder.local, dirs_exist_ok=True)
        return folder
    archive = source.with_name("packed")
    if name.startswith("tar"):
        with tarfile.open(archive, "w:gz" if name == "tar_gz" else "w") as packed:
            packed.add(source, "./top")
        return Folder(f"tar://top::{archive}", {})
    method = zipfile.ZIP_DEFLATED if name == "zip_deflated" else zipfile.ZIP_STORED
    with zipfile.ZipFile(archive, "w", method) as packed:
        for file in filter(lambda path: path.is_file(), source.rglob("*")):
            packed.write(file, file.relative_to(source))
    if name != "zip_on_s3":
        return Folder(f"zip://::{archive}", {})
    s3 = request.getfixturevalue("s3")
    fs.copy(archive, f"{s3.url}/a.zip", storage_options=s3.options)
    return Folder(f"zip://::{s3.url}/a.zip", {"s3": s3.options})
