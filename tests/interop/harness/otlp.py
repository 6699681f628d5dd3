"""otel-tui, a viewer of traces that is built on the OpenTelemetry Collector's own OTLP receiver.

It has a screen and no API. So exports reach it through a tap, which keeps what it has accepted.
"""

import fcntl
import os
import pty
import site
import struct
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx

from .process import TOOLS, eventually, free_port, is_listening, running, serving

TOKEN = "the-receivers-token-0123456789"
ROWS, COLUMNS = 80, 240


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    """Empty for a root."""
    attributes: dict[str, str]
    start: int
    end: int


def spans_in(export: bytes) -> Iterator[Span]:
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

    def values(owner: Any) -> dict[str, str]:
        return {it.key: it.value.string_value for it in owner.attributes}

    for source in trace_service_pb2.ExportTraceServiceRequest.FromString(export).resource_spans:
        for it in (span for scope in source.scope_spans for span in scope.spans):
            yield Span(
                values(source.resource)["service.name"],
                it.name,
                it.trace_id.hex(),
                it.span_id.hex(),
                it.parent_span_id.hex(),
                values(it),
                it.start_time_unix_nano,
                it.end_time_unix_nano,
            )


class Terminal:
    def __init__(self) -> None:
        import pyte

        self.keyboard, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self._screen, self._lock = pyte.Screen(COLUMNS, ROWS), threading.Lock()
        threading.Thread(target=self._draw, args=[pyte.ByteStream(self._screen)]).start()

    def _draw(self, stream: Any) -> None:
        # A read fails once nothing has the device open.
        with suppress(OSError), open(self.keyboard, "rb", buffering=0) as output:
            while drawn := output.read(65536):
                with self._lock:
                    stream.feed(drawn)

    def text(self) -> str:
        with self._lock:
            return "\n".join(self._screen.display)

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())

    def close(self) -> None:
        os.close(self.device)


class Receiver(ThreadingHTTPServer):
    def __init__(self, port: int, terminal: Terminal) -> None:
        super().__init__(("127.0.0.1", 0), Tap)
        self.url, self.viewer_url = (f"http://127.0.0.1:{it}" for it in (self.server_port, port))
        self.terminal = terminal
        self.accepted: list[bytes] = []
        self.refusals: list[int] = []

    def variables(self) -> dict[str, str]:
        """With which a program exports to it."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-team=ops,authorization=Bearer%20{TOKEN}",
        }

    def spans(self) -> list[Span]:
        return [span for export in list(self.accepted) for span in spans_in(export)]


class Tap(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        export = self.rfile.read(int(self.headers["Content-Length"]))
        url, headers = self.server.viewer_url + self.path, dict(self.headers)
        reply = httpx.post(url, content=export, headers=headers, timeout=120)
        if reply.is_success:
            self.server.accepted.append(export)
        else:
            self.server.refusals.append(reply.status_code)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet."""


@contextmanager
def otlp_receiver(folder: Path) -> Iterator[Receiver]:
    """It takes only exports that have its token."""
    installed = list(TOOLS.glob("otel/lib/python*/site-packages"))
    assert installed, "run tests/interop/install.sh otel otel-tui"
    site.addsitedir(str(installed[0]))
    port, terminal, log = free_port(), Terminal(), folder / "otel-tui.txt"
    # By default it listens on every interface, and serves metrics of its own.
    options = f"--host 127.0.0.1 --http {port} --grpc {free_port()} --disable-internal-metrics"
    # The first terminal that a new session opens becomes its own.
    on_terminal = ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(terminal.device)]
    command = [*on_terminal, str(TOOLS / "otel-tui/bin/otel-tui"), *options.split()]
    variables = {"AUTH_TOKEN": TOKEN, "TERM": "linux", "LANG": "C.UTF-8", "HOME": str(folder)}
    try:
        with running(command, log, variables) as viewer, serving(Receiver(port, terminal)) as tap:
            eventually(lambda: is_listening(port) or viewer.poll() is not None, "otel-tui")
            assert viewer.poll() is None, log.read_text()
            yield tap
    finally:
        terminal.close()
