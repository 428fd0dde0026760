"""moto's S3 server on loopback, behind a proxy that records requests and injects faults."""

import contextlib
import http.client
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

BUCKET = "bucket"


class Request(NamedTuple):
    method: str
    bucket: str
    key: str
    list_prefix: str | None


class ErrorResponse(NamedTuple):
    status: int
    code: str


UNAVAILABLE = ErrorResponse(503, "ServiceUnavailable")
ACCESS_DENIED = ErrorResponse(403, "AccessDenied")
LOSE_RESPONSE = "forward the request, then close the connection"
TRUNCATE_RESPONSE = "send half of the response body"
HANG = "send nothing until the proxy is reset"


class FaultProxy(ThreadingHTTPServer):
    """`select_fault(request)` returns one of the faults above, or None to forward the request."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port = upstream_port
        self.reset_event = threading.Event()
        self.reset()

    def reset(self):
        self.reset_event.set()
        self.reset_event = threading.Event()
        self.requests = []
        self.select_fault = lambda request: None

    def forward_request(self, method, path, body=b"", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream_port)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path).removeprefix("/").partition("/")
        query = parse_qs(url.query)
        list_prefix = query.get("prefix", [""])[0] if "list-type" in query else None
        request = Request(self.command, bucket, key, list_prefix)
        self.server.requests.append(request)
        reset_event, fault = self.server.reset_event, self.server.select_fault(request)
        self.close_connection = isinstance(fault, str)
        if fault == HANG:
            reset_event.wait()
            return
        if isinstance(fault, ErrorResponse):
            body = f"<Error><Code>{fault.code}</Code><Message>{fault.code}</Message></Error>"
            status, headers, body = fault.status, [("Content-Length", len(body))], body.encode()
        else:
            request_headers = {key: value for key, value in self.headers.items() if key != "Expect"}
            status, headers, body = self.server.forward_request(
                self.command, self.path, body, request_headers
            )
        if fault == LOSE_RESPONSE:
            return
        self.send_response_only(status)
        for name, value in headers:
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == TRUNCATE_RESPONSE else body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_request


@contextlib.contextmanager
def serve_s3():
    """Yield a proxy to a server with one empty bucket, and point `s3://` URLs at it."""
    s3fs = pytest.importorskip("s3fs", reason="needs the test extra")
    moto_server = pytest.importorskip("moto.server", reason="needs the test extra")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setattr("fsspec.config.conf", {})
        patch.setattr("fsspec.spec.conf", {})
        server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        stack.callback(server.stop)
        proxy = stack.enter_context(FaultProxy(server.get_host_and_port()[1]))
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            # The clients' own retries would hide whether psstrategy retries.
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        assert proxy.forward_request("PUT", f"/{BUCKET}")[0] == 200
        yield proxy
