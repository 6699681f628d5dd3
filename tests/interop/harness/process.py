"""Child processes and mock servers that stay on this machine and end with their test."""

import errno
import itertools
import os
import signal
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[3]
TOOLS = ROOT / ".tools"
BIN = Path(os.environ.get("A2A_GATEWAY_BIN", ROOT / "target" / "debug"))

T = TypeVar("T")
S = TypeVar("S", bound=socketserver.BaseServer)


def environment(**extra: str) -> dict[str, str]:
    """The caller's environment with dummy AWS settings in place of any real ones."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "A2A_"))}
    return kept | {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_EC2_METADATA_DISABLED": "true",
        "SAM_CLI_TELEMETRY": "0",
        "DO_NOT_TRACK": "1",
        **extra,
    }


# Below the range from which Linux gives ports to sockets that ask for none. Runs start apart.
PORTS = itertools.islice(itertools.cycle(range(20_000, 32_000)), os.getpid() * 101 % 12_000, None)


def free_port() -> int:
    """A port that no other socket takes by chance before its server has started."""
    port = next(PORTS)
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return free_port()
    return port


def eventually(check: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    """The first truthy result of `check`. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return result


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(
    command: Sequence[str | Path],
    log: Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` in a process group of its own, with its output in `log`."""
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment(**(env or {})),
            cwd=cwd,
            start_new_session=True,
        )
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


@contextmanager
def serving(server: S) -> Iterator[S]:
    """Runs a mock server in a thread, and closes it."""
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
