"""A server shaped like the Hugging Face Hub, with a second one for its large files."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.fs.services.site import Answer, Site, ranged

TOKEN = "hf_testing"
_LARGE_BYTES = 1000
_PAGE = 3
_REPOSITORY = r"(?P<id>[^/]+/[^/]+)"
_API = re.compile(
    rf"/api/(?P<type>model|dataset)s/{_REPOSITORY}"
    r"(?:/(?P<action>\w+)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<path>.*))?)?"
)
_DOWNLOAD = re.compile(
    rf"(?:/(?P<type>dataset)s)?/{_REPOSITORY}"
    r"/(?P<action>resolve)/(?P<revision>refs/pr/\d+|[^/]+)/(?P<path>.*)"
)


def _sha(data):
    return hashlib.sha1(data).hexdigest()


def _json(value, headers=()):
    return Answer(200, json.dumps(value).encode(), dict(headers))


def _error(status, code, headers=()):
    return Answer(status, b"{}", {"X-Error-Code": code, **dict(headers)})


@dataclass
class Repository:
    #: "public", "private" or "gated".
    access: str = "public"
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        """Make `files`, by their paths, the whole of a branch."""
        sha = self.branches[branch] = _sha(str(len(self.commits)).encode())
        self.commits[sha] = dict(files)
        return sha

    @property
    def files(self):
        return self.commits[self.branches["main"]]


class Hub(Site):
    def __init__(self):
        super().__init__()
        self.repositories, self.blobs = {}, {}
        self.signature = "a%2Fb"
        self.store = Site(self._signed)

    def add(self, name, files, access="public", type="model"):
        repository = self.repositories[type, name] = Repository(access)
        repository.commit(files)
        return repository

    def api_calls(self):
        return [request for request in self.requests if request.path.startswith("/api/")]

    def _signed(self, request):
        if not request.target.endswith(f"?sig={self.signature}"):
            return Answer(403)
        return ranged(request, self.blobs[request.path[1:]])

    def answer(self, request):
        if not (match := _API.fullmatch(request.path) or _DOWNLOAD.fullmatch(request.path)):
            return Answer(404)
        repository = self.repositories.get((match["type"] or "model", match["id"]))
        sent = request.headers.get("Authorization")
        is_trusted = sent == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not is_trusted):
            return _error(404 if sent else 401, "RepoNotFound")
        if repository.access == "gated" and match["action"] == "resolve" and not is_trusted:
            return _error(403 if sent else 401, "GatedRepo")
        revision = match["revision"] or "main"
        sha = repository.branches.get(revision, revision)
        if sha not in repository.commits:
            return _error(404, "RevisionNotFound")
        files = repository.commits[sha]
        if match["action"] == "resolve":
            return self._download(request, files.get(match["path"]), sha)
        if match["action"] == "tree":
            return self._tree(request, files, match["path"])
        if match["action"] == "preupload":
            listed = json.loads(request.body)["files"]
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return _json({"files": [{"path": file["path"], **modes} for file in listed]})
        if match["action"] == "commit":
            sha = repository.commit(_changed(files, request.body), revision)
            return _json({"commitUrl": f"{self.url}/{match['id']}/commit/{sha}", "commitOid": sha})
        return _json({"id": match["id"], "sha": sha})

    def _download(self, request, data, sha):
        if data is None:
            return _error(404, "EntryNotFound", {"X-Repo-Commit": sha})
        blob = _sha(data)
        if len(data) < _LARGE_BYTES:
            return ranged(request, data, {"X-Repo-Commit": sha, "ETag": f'"{blob}"'})
        self.blobs[blob] = data
        location = f"{self.store.url}/{blob}?sig={self.signature}"
        return Answer(302, headers={"X-Repo-Commit": sha, "Location": location})

    def _tree(self, request, files, folder):
        start, entries = f"{folder}/" if folder else "", {}
        for path in sorted(filter(lambda path: path.startswith(start), files)):
            name, below, _ = path.removeprefix(start).partition("/")
            entries[name] = {
                "type": "directory" if below else "file",
                "path": start + name,
                "size": 0 if below else len(files[path]),
                "oid": _sha(files[path]),
            }
        if folder and not entries:
            return _error(404, "EntryNotFound")
        first = int(request.query.get("cursor", 0))
        link = f'<{self.url}{request.target.partition("?")[0]}?cursor={first + _PAGE}>; rel="next"'
        more = {"Link": link} if first + _PAGE < len(entries) else {}
        return _json(list(entries.values())[first : first + _PAGE], more)


def _changed(files, lines):
    files = dict(files)
    for step in map(json.loads, lines.splitlines()):
        if step["key"] == "file":
            files[step["value"]["path"]] = base64.b64decode(step["value"]["content"])
        elif step["key"] == "deletedFile":
            del files[step["value"]["path"]]
    return files


@contextmanager
def running_hub():
    with Hub() as hub, hub.store:
        yield hub
