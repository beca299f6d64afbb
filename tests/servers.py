"""Real storage servers on loopback, as context managers and as pytest fixtures.

`moto_server()` and its like give a `Server`, whose `folder()` is a fresh, empty `Folder` with a
`url` and the `options` to reach it. Importing this module makes the environment safe for clients.
"""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.fs.proxy import Proxy
from tests.fs.services.hdfs import Arrow, WebHdfs

ROOT = Path(__file__).resolve().parents[1]
KEY, SECRET = "testing", "testing-secret"
AZURE_ACCOUNT, AZURE_KEY = "test", "dGVzdGluZw=="
SFTP_USER, SFTP_PASSWORD = "test", "sftp-password"
#: To this user, the SFTP server is one without OpenSSH's posix-rename extension.
SFTP_PLAIN_USER = "plain"
BUCKET = "bkt"

# No client may find real credentials, or ask a cloud's metadata service for some.
for _name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID=KEY,
    AWS_SECRET_ACCESS_KEY=SECRET,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
)

_folders = itertools.count()


class MissingServer(Exception):
    """A server or its client is not installed."""


@dataclass(frozen=True)
class Folder:
    url: str
    options: dict
    #: The same folder on this machine's disk, for the servers that serve one.
    local: Path | None = None
    #: What stands between the client and the server, for a `proxied` folder.
    proxy: Proxy | None = None


@dataclass(frozen=True)
class Server:
    url: str
    options: dict = field(default_factory=dict)
    local: Path | None = None

    def folder(self):
        name = f"t{next(_folders)}x"
        if self.local:
            (self.local / name).mkdir()
        return Folder(f"{self.url}/{name}", self.options, self.local and self.local / name)


@contextmanager
def proxied(folder, latency=0.0):
    """The same `Folder` or `Server`, through a `Proxy` that counts, delays and fails."""
    folder = folder.folder() if isinstance(folder, Server) else folder
    address = re.search(r"http://127\.0\.0\.1:\d+", f"{folder.url} {folder.options}")[0]
    with Proxy(address, latency) as proxy:
        options = {
            name: value.replace(address, proxy.url) if isinstance(value, str) else value
            for name, value in folder.options.items()
        }
        url = folder.url.replace(address, proxy.url)
        yield replace(folder, url=url, options=options, proxy=proxy)


def _need(*modules):
    for module in modules:
        if find_spec(module) is None:
            raise MissingServer(f"needs {module}")


def _program(name, folder):
    found = shutil.which(name, path=ROOT / ".tools" / folder) or shutil.which(name)
    if not found:
        raise MissingServer(f"needs {name}: run .ci/install-servers")
    return found


def _is_up(port, health):
    try:
        if health:
            urllib.request.urlopen(f"http://127.0.0.1:{port}{health}", timeout=5).close()
        else:
            socket.create_connection(("127.0.0.1", port), timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def _running(command, health="", **environment):
    """Run a command, with {port} and {data} filled in, until the block ends."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="ckpt-server-") as scratch:
        data, log = Path(scratch, "data"), Path(scratch, "log")
        data.mkdir()
        words = [str(word).format(port=port, data=data) for word in command]
        with log.open("wb") as output:
            process = subprocess.Popen(
                words,
                cwd=scratch,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 120
            while not _is_up(port, health):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{words} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield port, data
        finally:
            process.kill()
            process.wait()


def _s3_at(port):
    import s3fs

    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}
    s3fs.S3FileSystem(**options, skip_instance_cache=True).mkdir(BUCKET)
    return Server(f"s3://{BUCKET}", options)


@contextmanager
def moto_server():
    _need("moto", "flask", "flask_cors", "s3fs")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"]
    with _running(command) as (port, _):
        yield _s3_at(port)


@contextmanager
def minio_server():
    _need("s3fs")
    command = [_program("minio", "minio/bin"), "server", "{data}", "--quiet"]
    command += ["--address", "127.0.0.1:{port}", "--certs-dir", "certs"]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with _running(command, "/minio/health/cluster", **settings) as (port, _):
        yield _s3_at(port)


@contextmanager
def gcs_server():
    _need("gcp_storage_emulator", "gcsfs")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    command += ["--port", "{port}", "--in-memory", "--default-bucket", BUCKET, "-q"]
    with _running(command) as (port, _):
        endpoint = f"http://127.0.0.1:{port}"
        yield Server(f"gs://{BUCKET}", {"endpoint_url": endpoint, "token": "anon", "project": "p"})


@contextmanager
def azurite_server():
    _need("adlfs")
    command = [_program("azurite-blob", "azurite/node_modules/.bin"), "--silent"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", "{port}", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}") as (port, _):
        from azure.storage.blob import BlobServiceClient

        connection = azure_connection(f"http://127.0.0.1:{port}")
        with BlobServiceClient.from_connection_string(connection) as service:
            service.create_container(BUCKET)
        yield Server(f"az://{BUCKET}", {"connection_string": connection})


def azure_connection(endpoint):
    return (
        f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};"
        f"BlobEndpoint={endpoint}/{AZURE_ACCOUNT};"
    )


@contextmanager
def sftp_server():
    _need("asyncssh", "paramiko")
    login = json.dumps([SFTP_USER, SFTP_PLAIN_USER, SFTP_PASSWORD])
    command = [sys.executable, ROOT / "tests/fs/serve.py", "sftp", "{port}", "{data}", login]
    with _running(command) as (port, data):
        options = {"username": SFTP_USER, "password": SFTP_PASSWORD}
        options |= {"look_for_keys": False, "allow_agent": False, "host_key_policy": "auto_add"}
        yield Server(f"sftp://127.0.0.1:{port}", options, data)


@contextmanager
def http_server(ranges=True):
    _need("aiohttp", "requests")
    if ranges:
        command = [ROOT / "tests/fs/serve.py", "http", "{port}", "{data}"]
    else:
        command = ["-m", "http.server", "{port}", "--bind", "127.0.0.1", "--directory", "{data}"]
    with _running([sys.executable, *command]) as (port, data):
        yield Server(f"http://127.0.0.1:{port}", {}, data)


@contextmanager
def webhdfs_server(gateway=False):
    _need("requests")
    with tempfile.TemporaryDirectory() as data, WebHdfs(Path(data), gateway) as site:
        yield Server(f"webhdfs://127.0.0.1:{site.port}", {}, Path(data))


@contextmanager
def hdfs_server():
    """No server, but pyarrow's own client on a model of one."""
    _need("pyarrow")
    from fsspec.implementations.arrow import ArrowFSWrapper

    with tempfile.TemporaryDirectory() as data:
        yield Server(f"hdfs://{data}", {"fs": ArrowFSWrapper(Arrow())}, Path(data))


SERVERS = {
    "s3": moto_server,
    "minio": minio_server,
    "gcs": gcs_server,
    "azure": azurite_server,
    "sftp": sftp_server,
    "hdfs": hdfs_server,
    "webhdfs": webhdfs_server,
    "webhdfs_gateway": lambda: webhdfs_server(gateway=True),
    "http": http_server,
    "http_without_ranges": lambda: http_server(ranges=False),
}


@pytest.fixture(scope="session")
def server():
    """`server(name)` is the running `Server` of that name in `SERVERS`, started on first use."""
    running = {}

    def start(name):
        if name not in running:
            try:
                running[name] = stack.enter_context(SERVERS[name]())
            except MissingServer as missing:
                pytest.skip(str(missing))
        return running[name]

    with ExitStack() as stack:
        yield start


def _folder_fixture(name):
    return pytest.fixture(name=name)(lambda server: server(name).folder())


# One fixture for each server, by its name, gives a fresh `Folder`.
globals().update({f"_{name}_fixture": _folder_fixture(name) for name in SERVERS})


@pytest.fixture
def watched_s3(s3):
    """A `Folder` on moto, with a `proxy` in front."""
    with proxied(s3) as folder:
        yield folder
