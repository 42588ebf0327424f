"""A Dask cluster and an S3 server for the tests, all on 127.0.0.1."""

import contextlib
import json
import logging
import random
import subprocess
import sys
import threading
import time

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
DELETE_ERROR = (
    b"<DeleteResult><Error><Key>out</Key><Code>AccessDenied</Code></Error></DeleteResult>"
)


class S3:
    """moto, behind a layer that records requests and can fail some of them."""

    def __init__(self, socket):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._lock = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self.reset()
        socket.listen(128)
        self._server = make_server(*socket.getsockname(), self, threaded=True, fd=socket.fileno())
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self._server.port}",
            "key": "dummy-key-id",
            "secret": "dummy-s3cr3t",
        }
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.failures, self.before_request = [], 0, None
        self.failing_share, self.failure = 0, ("500 Internal Server Error", "InternalError")
        self._random, self.refuses_deletes = random.Random(0), False

    def stop(self):
        self._server.shutdown()

    def __call__(self, environ, start_response):
        self.requests.append(
            (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"))
        )
        if self.before_request:
            self.before_request(environ)
        if self.refuses_deletes and environ["QUERY_STRING"].startswith("delete"):
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            start_response("200 OK", [("Content-Length", str(len(DELETE_ERROR)))])
            return [DELETE_ERROR]
        if self._random.random() >= self.failing_share:
            with self._lock:  # S3 checks a condition and writes in one step
                return list(self._app(environ, start_response))
        self.failures += 1
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        body = f"<Error><Code>{self.failure[1]}</Code><Message>dummy-key-id</Message></Error>"
        body = "" if environ["REQUEST_METHOD"] == "HEAD" else body
        start_response(self.failure[0], [("Content-Length", str(len(body)))])
        return [body.encode()]


@contextlib.contextmanager
def run_dask(*arguments, **options):
    command = [
        sys.executable,
        "-m",
        "dask",
        *arguments,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def scheduler_command(directory):
    """`dask scheduler`; yields its address."""
    file = directory / "scheduler.json"
    with run_dask("scheduler", "--port", "0", "--scheduler-file", file) as process:
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert process.poll() is None
            time.sleep(0.05)
        yield json.loads(file.read_text())["address"]


def worker_command(address, **options):
    return run_dask("worker", address, "--nthreads", "1", "--no-nanny", **options)
