"""An HTTP proxy on loopback that records requests, and can delay or fail them."""

import http.client
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_PIECE = 1 << 20
_CODES = {
    429: "SlowDown",
    403: "AccessDenied",
    500: "InternalError",
    501: "NotImplemented",
    503: "Unavailable",
}


@dataclass
class Request:
    method: str
    #: Unescaped, and without the query.
    path: str
    query: str
    headers: dict
    #: The sizes of the request's body and of the answer's.
    sent: int = 0
    received: int = 0


@dataclass
class _Fault:
    status: int | None
    when: object
    times: float
    after: bool
    code: str | None


class Proxy:
    """`requests` lists what has passed. Every request waits `latency` seconds first."""

    def __init__(self, upstream, latency=0.0):
        self.upstream = urlsplit(upstream).netloc
        self.latency = latency
        self.requests = []
        self._faults = []
        self._mutex = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def fail(
        self, status, when=lambda request: True, *, times=float("inf"), after=False, code=None
    ):
        """Answer matching requests with `status`; with `after`, once the server has acted on them.

        A status of None passes the request on, and cuts the connection half-way through the answer.
        `code` is the service's name for the failure.
        """
        self._faults.append(_Fault(status, when, times, after or status is None, code))

    def reset(self):
        """Forget the requests so far, and every fault."""
        self.requests.clear()
        self._faults.clear()

    def _admit(self, request):
        with self._mutex:
            self.requests.append(request)
            for fault in self._faults:
                if fault.times > 0 and fault.when(request):
                    fault.times -= 1
                    return fault
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up when they are interrupted."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.proxy.upstream)

    def finish(self):
        self.upstream.close()
        super().finish()

    def log_message(self, *arguments):
        pass

    def relay(self):
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, unquote(path), query, headers, len(body))
        fault = self.server.proxy._admit(request)
        time.sleep(self.server.proxy.latency)
        if fault and not fault.after:
            return self.refuse(fault.status, fault.code)
        headers = {name: value for name, value in headers.items() if name != "expect"}
        try:
            answer = self.ask(body, headers)
        except ConnectionError:  # the server had closed an idle connection
            self.upstream.close()
            answer = self.ask(body, headers)
        if fault and fault.status:
            answer.read()
            return self.refuse(fault.status, fault.code)
        return self.forward(answer, request, cut=bool(fault))

    def ask(self, body, headers):
        self.upstream.request(self.command, self.path, body or None, headers)
        return self.upstream.getresponse()

    def forward(self, answer, request, cut):
        whole = None if answer.getheader("content-length") and not cut else answer.read()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if not answer.getheader("content-length"):
            self.send_header("Content-Length", str(len(whole)))
        self.end_headers()
        if cut:
            whole, self.close_connection = whole[: len(whole) // 2], True
        for piece in iter(lambda: answer.read(_PIECE), b"") if whole is None else [whole]:
            request.received += len(piece)
            self.wfile.write(piece)

    def refuse(self, status, code):
        code = code or _CODES.get(status, "Failure")
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/xml")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
