"""The operator's console, running on a stack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.process import BIN, eventually, running

from .stack import Stack


@contextmanager
def console(stack: Stack) -> Iterator[Callable[[str], object]]:
    """Yields a function that gets a path of its API."""
    gateway = stack.gateway
    log = gateway.folder / "console.log"
    command = [str(BIN / "a2a-gateway"), "--stack", gateway.stack, "console", "--port", "0"]
    with running(command, log, {"AWS_ENDPOINT_URL": gateway.aws}) as process:
        lines = eventually(lambda: log.read_text().rpartition("\n")[0], "the console")
        url, secret = lines.splitlines()[0].split("#")
        headers = {"Authorization": f"Bearer {secret}"}
        stack.also_metered.append(process.pid)
        yield lambda path: stack.peer.http.get(
            f"{url}api/{path}", headers=headers
        ).raise_for_status()
        stack.also_metered.remove(process.pid)
