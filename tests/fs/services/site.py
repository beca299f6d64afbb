"""A web server in this process, whose answers a test decides."""

import re
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote


@dataclass
class Request:
    method: str
    #: The path and the query, as they were sent.
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    #: Hang up after this many bytes of the body.
    cut: int | None = None


def ranged(request, data, headers=()):
    """`data`, or the range of it that was asked for."""
    if "Range" not in request.headers:
        return Answer(200, data, dict(headers))
    first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    body = data[first : last + 1]
    span = f"{first}-{first + len(body) - 1}" if body else "*"
    headers = {**dict(headers), "Content-Range": f"bytes {span}/{len(data)}"}
    return Answer(206 if body else 416, body, headers)


class Site:
    """`answer(request)` gives an `Answer`. Those in `interruptions` are sent before it is asked."""

    def __init__(self, answer=None):
        self.answer = answer or self.answer
        self.requests, self.interruptions = [], []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def serve(self):
        site, body = self.server.site, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        site.requests.append(request)
        answer = site.interruptions.pop(0) if site.interruptions else site.answer(request)
        self.send_response_only(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: answer.cut])
        self.close_connection = answer.cut is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
