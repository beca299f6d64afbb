"""HDFS on a local folder: as a WebHDFS server, and as pyarrow presents it."""

import json
import os
from urllib.parse import quote

from tests.fs.services.site import Answer, Site


def _json(value, status=200):
    return Answer(status, json.dumps(value).encode())


def _exception(status, name):
    return _json({"RemoteException": {"exception": name, "message": name}}, status)


def _status(file, suffix=""):
    found = file.stat()
    return {
        "type": "DIRECTORY" if file.is_dir() else "FILE",
        "length": found.st_size,
        "modificationTime": found.st_mtime_ns // 10**6,
        "fileId": found.st_ino,
        "pathSuffix": suffix,
    }


class WebHdfs(Site):
    """The name node and a data node. A `gateway` ignores `renameoptions`."""

    def __init__(self, root, gateway=False):
        super().__init__()
        self.root, self.gateway = root, gateway

    def answer(self, request):
        node, _, path = request.path.partition("/v1/")
        file, query = self.root / path, request.query
        try:
            if node == "/data":
                return self._data_node(file, query, request.body)
            if query["op"] in ("OPEN", "CREATE", "APPEND"):
                location = f"{self.url}/data/v1/{quote(path)}?{request.target.partition('?')[2]}"
                return Answer(307, headers={"Location": location})
            return self._name_node(file, query)
        except (FileNotFoundError, NotADirectoryError):
            return _exception(404, "FileNotFoundException")
        except OSError:
            return _exception(403, "IOException")

    def _data_node(self, file, query, body):
        if query["op"] == "OPEN":
            with file.open("rb") as opened:
                opened.seek(int(query["offset"]))
                return Answer(200, opened.read(int(query["length"])))
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb" if query["op"] == "CREATE" else "ab") as opened:
            opened.write(body)
        return Answer(200)

    def _name_node(self, file, query):
        match query["op"]:
            case "GETFILESTATUS":
                return _json({"FileStatus": _status(file)})
            case "LISTSTATUS":
                listed = [_status(child, child.name) for child in file.iterdir()]
                return _json({"FileStatuses": {"FileStatus": listed}})
            case "MKDIRS":
                file.mkdir(parents=True, exist_ok=True)
            case "DELETE":
                if not file.exists():
                    return _json({"boolean": False})
                (file.rmdir if file.is_dir() else file.unlink)()
            case "RENAME":
                target = self.root / query["destination"].lstrip("/")
                replaces = query.get("renameoptions") == "OVERWRITE" and not self.gateway
                if not replaces and (target.exists() or not file.exists()):
                    return _json({"boolean": False})
                file.replace(target)
        return _json({"boolean": True})


class Arrow:
    """pyarrow's local filesystem, with the habits of its HDFS one. `before` may raise."""

    type_name = "hdfs"

    def __init__(self):
        from pyarrow.fs import LocalFileSystem

        self._local = LocalFileSystem()
        self.before = lambda action: None

    def __getattr__(self, name):
        self.before(name)
        return getattr(self._local, name)

    def get_file_info(self, paths):
        from pyarrow.fs import FileInfo, FileType

        try:
            self.before("get_file_info")
        except OSError:
            if isinstance(paths, list):
                return [FileInfo(path, FileType.NotFound) for path in paths]
            raise
        return self._local.get_file_info(paths)

    def move(self, source, target):
        if os.path.isfile(target):
            self.delete_file(target)
        self.before("move")
        os.rename(source, target)
